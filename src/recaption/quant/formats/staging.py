"""Build a checkpoint out of sight, and rename it into place when it is whole."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from recaption.errors import InputError
from recaption.quant.formats.folder import OWN_SETTINGS, OWN_SHARDS


@contextmanager
def writing(output: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot write {output}: {getattr(error, 'strerror', None) or error}") from error


@contextmanager
def staged_folder(output: Path, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `output` if the block succeeds. What a killed run left is reclaimed."""
    target = output.expanduser().resolve()
    stage = target.parent / f".{target.name}.partial"
    new, old, lock = stage / "new", stage / "old", FileLock(stage / "lock", blocking=False)
    with writing(output):
        _is_to_be_replaced(target, overwrite)
        stage.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            raise InputError(f"another process is writing {output}") from None
    try:
        with writing(output):
            if old.exists() and not target.exists():  # A run was killed between its two renames.
                old.rename(target)
                _is_to_be_replaced(target, overwrite)
            for leftover in filter(Path.exists, (new, old)):
                shutil.rmtree(leftover)
            new.mkdir()
        yield new
        with writing(output):
            for path in (*new.iterdir(), new):
                _sync(path)
            if _is_to_be_replaced(target, overwrite):
                target.rename(old)
            new.rename(target)
            _sync(target.parent)
    finally:
        if target.exists() or not old.exists():
            shutil.rmtree(stage, ignore_errors=True)
        lock.release()


def _is_to_be_replaced(target: Path, overwrite: bool) -> bool:
    """Whether a checkpoint is in the way. Raises InputError if anything is that must stay."""
    if not target.exists():
        return False
    if not target.is_dir() or target.is_mount():
        raise InputError(f"{target} is a file or a mount point; name a new folder")
    if not any(target.iterdir()):
        return False
    if not ((target / OWN_SETTINGS).exists() and any(target.glob(OWN_SHARDS))):
        raise InputError(f"{target} exists and is not a recaption checkpoint; name a new folder")
    if not overwrite:
        raise InputError(f"{target} exists; name a new folder, or replace it with --overwrite")
    return True


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
