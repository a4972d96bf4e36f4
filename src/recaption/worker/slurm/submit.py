"""Handing a script to sbatch, and checking first what would fail every task."""

import codecs
import os
import subprocess
from pathlib import Path

from recaption.errors import InputError


def check_setup(path: Path) -> Path:
    try:
        text = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if b"\r\n" in text or b"\0" in text or text.startswith(codecs.BOM_UTF8):
        raise InputError(f"bash cannot source {path}: save it as UTF-8 with Unix line ends and no BOM")
    return path.absolute()


def submit(script: str) -> int:
    """Return sbatch's exit code. Its output is ours."""
    try:
        return subprocess.run(["sbatch"], input=os.fsencode(script), check=False).returncode
    except OSError as error:
        raise InputError(
            f"cannot run sbatch ({error.strerror}): leave out --submit to print the script"
        ) from error
