"""`X.json.backup`, which may be ours or QServe's, and the files that we set aside instead of deleting."""

import logging
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from recaption.shards import disk, stored

logger = logging.getLogger("recaption")


@dataclass(frozen=True)
class _Mark:
    """Written before our backup is. A backup that has no mark with its digest is someone else's."""

    digest: str
    field: str
    run: int
    kept: bool = False


class Backup:
    def __init__(self, shard: Path, state: Path) -> None:
        self.path = shard.with_name(f"{shard.name}.backup")
        self._shard = shard
        self._mark_path = state / "backup.mark"
        self._temporary = state / "tmp"
        self._aside = shard.parent / stored.STATE_FOLDER / "aside"

    def is_at_rest(self) -> bool:
        """Whether there is nothing to tidy: no backup, or one that the user asked to keep."""
        mark = self._read_mark()
        return mark.kept if mark else not disk.exists(self.path)

    def set_aside_if_foreign(self) -> None:
        mark, data = self._read_mark(), disk.read(self.path)
        if data is None or mark is None or mark.digest != stored.digest(data):
            self._set_aside()

    def ensure(self, data: bytes, field: str, run: int) -> None:
        """Back up the shard's content, unless that was done before a kill or earlier in this run."""
        if mark := self._read_mark():
            if not mark.kept or (mark.field, mark.run) == (field, run):
                return
            self._set_aside()
        self._write_mark(_Mark(stored.digest(data), field, run))
        disk.replace(self.path, data, via=self._temporary, like=self._shard)

    def release(self, *, keep: bool) -> None:
        mark = self._read_mark()
        if mark is None or mark.kept:
            return
        if keep:
            self._write_mark(replace(mark, kept=True))
        else:
            disk.remove(self.path)
            disk.remove(self._mark_path)

    def keep_broken_shard(self, data: bytes) -> Path:
        target = self._place_aside("broken", data)
        disk.replace(target, data, via=self._temporary, like=self._shard)
        return target

    def _set_aside(self) -> None:
        if (data := disk.read(self.path)) is not None:
            target = self._place_aside("backup", data)
            disk.move(self.path, target)
            logger.info("%s is from an earlier run: moved it to %s", self.path.name, target)
        disk.remove(self._mark_path)

    def _place_aside(self, kind: str, data: bytes) -> Path:
        """Named by content, so that no file there replaces another and a rerun adds no second copy."""
        disk.make_folder(self._aside)
        return self._aside / f"{self._shard.name}.{kind}-{stored.digest(data)[:12]}"

    def _read_mark(self) -> _Mark | None:
        if (data := disk.read(self._mark_path)) is None:
            return None
        with stored.decoding(self._mark_path):
            return _Mark(**stored.decode(data, self._mark_path))

    def _write_mark(self, mark: _Mark) -> None:
        disk.replace(self._mark_path, stored.encode(asdict(mark)), via=self._temporary)
