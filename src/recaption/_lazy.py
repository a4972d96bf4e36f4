"""Exports that load on first use, so that `status` and a skipped shard never wait for torch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def lazy_exports(package: str, **submodules: str) -> Callable[[str], Any]:
    """Return a module `__getattr__` that finds each name in the submodule given for it."""

    def find(name: str) -> Any:
        if name not in submodules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{submodules[name]}"), name)

    return find
