"""With --save_dir, a shard is a copy of the input, which is then rewritten in place like any other."""

from pathlib import Path

from recaption.shards import disk, stored
from recaption.shards.disk import Stamp
from recaption.shards.errors import ShardError
from recaption.shards.formats.base import View
from recaption.shards.shard import Shard

_Copied = dict[str, tuple[Stamp, str]]
"""The stamp and digest that each input file had when it was copied."""


def is_copied(shard: Shard) -> bool:
    return disk.exists(_record(shard)) and disk.exists(shard.main_file)


def is_current(shard: Shard, view: View) -> bool:
    """Whether the input is as it was when it was copied, judging by sizes and times."""
    return shard.origin is None or (is_copied(shard) and not _suspects(shard.origin, view, _load(shard)))


def readable(shard: Shard, view: View) -> Shard:
    """The input until it is copied, and then the copy. Raises ShardError if the input has changed since."""
    if shard.origin is None:
        return shard
    if not is_copied(shard):
        return shard.origin
    copied = _load(shard)
    for name, stamp in _suspects(shard.origin, view, copied).items():
        path = shard.origin.path.with_name(name)
        if stamp is None or name not in copied or disk.digest(path) != copied[name][1]:
            raise ShardError(f"{path} has changed since it was copied: run `rewrite` again")
    return shard


def refresh(shard: Shard, view: View) -> None:
    """Copy what is new. The caller owns the shard."""
    if (origin := shard.origin) is None:
        return
    if origin.tar and shard.tar:
        disk.link(shard.tar, origin.tar)
    copied = _load(shard)
    suspects = _suspects(origin, view, copied)
    present = set(disk.names_in(shard.path.parent))
    suspects |= {name: stamp for name, stamp in origin.data_files(view).items() if name not in present}
    for name, stamp in suspects.items():
        source, copy = origin.path.with_name(name), shard.path.with_name(name)
        was = copied.pop(name)[1] if name in copied else None
        now = disk.digest(source) if stamp and name in present else None
        if name in present and (now is None or now != was) and (there := disk.digest(copy)) != now:
            # A changed caption file is just a new source, but a shard also holds other rows' results.
            if was is None or (there != was and shard.layout.format != "txt"):
                raise ShardError(_conflict(source, copy, was_copied=was is not None))
            now = None
        if stamp is None:
            disk.remove(copy)
        else:
            copied[name] = stamp, now or disk.copy(source, copy, via=shard.state / "tmp")
    if suspects or not disk.exists(_record(shard)):
        disk.replace(_record(shard), stored.encode({"files": copied}), via=shard.state / "tmp")


def _conflict(source: Path, copy: Path, was_copied: bool) -> str:
    cause = (
        f"{source} has changed since it was copied to {copy}"
        if was_copied
        else f"{copy} is no copy of {source}"
    )
    return f"{cause}: move that away to start afresh, or give another --save_dir"


def _suspects(origin: Shard, view: View, copied: _Copied) -> dict[str, Stamp | None]:
    """The input's files that are new or have another stamp, and with None those that are gone."""
    now = origin.data_files(view)
    others = (name for name in copied if name not in now)
    gone = dict.fromkeys(name for name in others if not disk.exists(origin.path.with_name(name)))
    return gone | {
        name: stamp for name, stamp in now.items() if name not in copied or copied[name][0] != stamp
    }


def _record(shard: Shard) -> Path:
    return shard.state / "origin"


def _load(shard: Shard) -> _Copied:
    if (data := disk.read(_record(shard))) is None:
        return {}
    with stored.decoding(_record(shard)):
        files = stored.decode(data, _record(shard))["files"]
        return {name: (Stamp(*stamp), digest) for name, (stamp, digest) in files.items()}
