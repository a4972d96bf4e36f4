"""Which files are shards, and in which order they are numbered."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from recaption.errors import InputError
from recaption.shards.json_document import detect_encoding
from recaption.shards.shard import Shard

logger = logging.getLogger("recaption")

_INDEX_ENDINGS = ("_info.json", "_stats.json")
_WIDS_MARK = re.compile(r'"wids_version"\s*:\s*\d|"shardlist"\s*:\s*\[')
_WHOLE_NUMBER = re.compile(r"([0-9]{1,18})(\.0*)?")  # Data frames write 4 as 4.0, or as "4".
_HEAD_BYTES = 1 << 14
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class DataSet:
    folder: Path
    shards: list[Shard]
    qserve_names: list[str]  # What QServe's script would number: every name that ends in .json.

    def numbering_note(self) -> str | None:
        """Say so if some index means another shard to us than to QServe."""
        for index, shard in enumerate(self.shards):
            theirs = self.qserve_names[index] if index < len(self.qserve_names) else "nothing"
            if theirs != shard.name:
                return f"shards are numbered differently from QServe: {index} is {shard.name}, not {theirs}"
        return None


def find_shards(data_path: Path, info_path: Path | None = None) -> DataSet:
    """List a folder's shards, or take a file as the only one. Raise InputError if there is none."""
    try:
        if data_path.is_dir():
            return _list_folder(data_path, info_path)
        data_path.stat()
    except OSError as error:
        raise InputError(f"cannot read {data_path}: {error.strerror}") from error
    counts = _read_info(info_path) if info_path else {}
    if info_path and data_path.name not in counts:
        raise InputError(f"{info_path} does not list {data_path.name}")
    return DataSet(data_path.parent, [Shard(data_path, counts.get(data_path.name))], [data_path.name])


def first_of(names: Sequence[str]) -> str:
    """Names a few shards or thousands in one short line."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more:,} more" if more > 0 else "")


def _list_folder(folder: Path, info_path: Path | None) -> DataSet:
    with os.scandir(folder) as entries:
        is_folder = {entry.name: entry.is_dir() for entry in entries}
    names = sorted(name for name in is_folder if name.endswith(".json"))
    # A file that has a tar is a shard, so the usual large folder is listed without opening anything.
    beside_tar = {_json_name(name) for name in is_folder if name.endswith(".tar")}

    def is_shard(name: str) -> bool:
        if is_folder[name] or name.startswith("."):
            return False
        return name in beside_tar or not (name.endswith(_INDEX_ENDINGS) or _is_wids_index(folder / name))

    if info_path:
        counts = _read_info(info_path)
        if unlisted := [name for name in names if name not in counts and is_shard(name)]:
            logger.warning("leaving out %s, which %s does not list", first_of(unlisted), info_path)
        return DataSet(folder, [Shard(folder / name, rows) for name, rows in counts.items()], names)
    if shards := [Shard(folder / name) for name in names if is_shard(name)]:
        return DataSet(folder, shards, names)
    raise InputError(f"{folder} holds no shards (*.json)")


def _is_wids_index(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
            if not _WIDS_MARK.search(head.decode(detect_encoding(head), "ignore")):
                return False
            content = json.loads(head + file.read())  # The mark may be only a field of a shard's rows.
    except OSError:
        return False  # It keeps its number, and fails as a shard.
    except (ValueError, RecursionError):
        return True  # An index that is half-written must not shift the numbering.
    return not (isinstance(content, dict) and all(isinstance(row, dict) for row in content.values()))


def _json_name(tar_name: str) -> str:
    return tar_name.replace(".tar", ".json")


def _read_info(path: Path) -> dict[str, int]:
    """Each shard's name and sample count, in the order of a wids file."""
    try:
        info = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    entries = info.get("shardlist") if isinstance(info, dict) else None
    if not isinstance(entries, list) or not entries:
        raise InputError(f'{path} is not a wids index: it has no shards in a "shardlist"')
    listed = []
    for index, entry in enumerate(entries):
        fields = entry if isinstance(entry, dict) else {}
        name = PurePosixPath(url).name if isinstance(url := fields.get("url"), str) else ""
        count = _WHOLE_NUMBER.fullmatch(str(fields.get("nsamples")))
        if not name.strip(".") or not name.isprintable() or not count:
            raise InputError(f'{path}: entry {index} needs a "url" and a whole number of "nsamples"')
        listed.append((_json_name(name), int(count[1])))
    [(name, times)] = Counter(name for name, _ in listed).most_common(1)
    if times > 1:
        raise InputError(f"{path} lists {name} {times} times")
    return dict(listed)
