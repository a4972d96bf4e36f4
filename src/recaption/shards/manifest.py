"""The manifest: a line of counts, so that a skip reads little, and then a line with every row's record."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from recaption.shards import disk, stored
from recaption.shards.disk import Stamp
from recaption.shards.records import Record, Summary


class Header(NamedTuple):
    stamp: Stamp  # Of the shard that was counted.
    summary: Summary


def encode(stamp: Stamp, summary: Summary, records: Mapping[str, Record]) -> bytes:
    header = {"shard": stamp._asdict(), **vars(summary)}
    return stored.encode(header) + stored.encode({"rows": dict(sorted(records.items()))})


def read_header(path: Path) -> Header | None:
    with disk.reading(path), suppress(FileNotFoundError), path.open("rb") as file, stored.decoding(path):
        header = stored.decode(file.readline(), path)
        return Header(Stamp(**header.pop("shard")), Summary(**header))
    return None


def read_records(path: Path) -> dict[str, Record]:
    if (data := disk.read(path)) is None:
        return {}
    with stored.decoding(path):
        rows = stored.decode(data.partition(b"\n")[2], path)["rows"]
        return {key: Record(*row) for key, row in rows.items()}
