"""Argument parsing: one-line errors, both spellings of every flag, and the flags that commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from recaption.errors import InputError


class _OneSpelling(argparse.HelpFormatter):
    def _format_action_invocation(self, action: argparse.Action) -> str:
        return super()._format_action_invocation(action).split(", --")[0]


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # Without abbreviations, a new flag never breaks an old command line.
        super().__init__(allow_abbrev=False, formatter_class=_OneSpelling, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")

    def flag(self, name: str, help: str, **options: Any) -> None:
        word = name.removeprefix("--")
        spellings = dict.fromkeys((name, f"--{word.replace('_', '-')}", f"--{word.replace('-', '_')}"))
        self.add_argument(*spellings, help=help, **options)

    def switch(self, name: str, help: str) -> None:
        self.flag(name, help, action="store_true")

    def data_path_flag(self) -> None:
        self.flag(
            "--data_path", "a folder of shards, or one shard", type=path, required=True, metavar="DIR|FILE"
        )

    def max_failed_flag(self) -> None:
        help = "the share of rows that may fail without exit code 3 (default: 0)"
        self.flag("--max-failed", help, type=fraction, default=0.0, metavar="FRACTION")


def name(text: str) -> str:
    if not text:  # Usually an unset shell variable.
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def path(text: str) -> Path:
    return Path(name(text))


def fraction(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, not {text}")
    return value


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if (value := int(text)) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {text}")
        return value

    return integer
