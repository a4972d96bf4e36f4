"""A JSON list that is on disk after every change."""

import json
from pathlib import Path

from recaption.errors import InputError

from .arm import Json


class Records:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self.all: list[Json] = json.loads(path.read_bytes()) if path.exists() else []
            if not (
                isinstance(self.all, list) and all({"machine", "runs"} <= set(each) for each in self.all)
            ):
                raise ValueError
        except (OSError, ValueError, TypeError):
            raise InputError(f"{path} is not a result file of this benchmark") from None

    def save(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        draft = self._path.with_name(f"{self._path.name}.part")
        draft.write_text(json.dumps(self.all, indent=1) + "\n")
        draft.replace(self._path)
