"""The rank that torchrun or srun gave this process."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from recaption.errors import InputError

_FIRST_SPECIAL_STEP = 0xFFFF_FFF0  # Slurm numbers its batch, extern and interactive steps from here.


class Rank(NamedTuple):
    launcher: Literal["torchrun", "srun"]
    number: int
    size: int
    local: int | None  # Among those of its machine.


def rank_from(environ: Mapping[str, str]) -> Rank | None:
    """None for a process that was started alone. torchrun comes first, since srun may have started it."""
    if environ.get("RANK") and environ.get("WORLD_SIZE"):
        return _read("torchrun", environ, "RANK", "WORLD_SIZE", "LOCAL_RANK")
    # A batch script and a shell in an allocation have SLURM_PROCID and SLURM_NTASKS too, but run only once.
    if environ.get("SLURM_PROCID") and environ.get("SLURM_STEP_NUM_TASKS"):
        step = environ.get("SLURM_STEP_ID", "0")
        if step.isdecimal() and int(step) < _FIRST_SPECIAL_STEP and "SLURM_PTY_PORT" not in environ:
            return _read("srun", environ, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return None


def shares_a_machine(environ: Mapping[str, str]) -> bool:
    """Whether this process's launcher has put several ranks on one."""
    if not (rank := rank_from(environ)):
        return False
    if rank.launcher == "torchrun":
        return environ.get("LOCAL_WORLD_SIZE", "1") != "1" or bool(rank.local)
    return environ.get("SLURM_STEP_NUM_NODES", str(rank.size)) != str(rank.size) or bool(rank.local)


def _read(
    launcher: Literal["torchrun", "srun"], environ: Mapping[str, str], rank: str, size: str, local: str
) -> Rank | None:
    def number(name: str) -> int:
        if not ((text := environ[name].strip()).isdecimal() and len(text) < 10):
            raise InputError(f"${name} must be a whole number from 0, not {text!r:.40}")
        return int(text)

    found = Rank(launcher, number(rank), number(size), number(local) if environ.get(local) else None)
    if found.number >= found.size:
        raise InputError(f"${rank} is {found.number}, and must be below ${size}, which is {found.size}")
    return found if found.size > 1 else None
