"""An arm of a comparison, and what one gives back. Imports no torch: the arms' own processes do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from recaption.bench.meter import Work
from recaption.engine.args import EngineArgs
from recaption.rewrite import Recipe


class Row(NamedTuple):
    place: str
    sources: Mapping[str, object]


@dataclass(frozen=True)
class Facts:
    precision: str
    kernels: str
    card: str | None
    kv_tokens: int
    kv_bytes: int
    vocabulary: str
    """A digest. Logits can be compared only between arms that have the same."""
    load_seconds: float
    warnings: list[str]


@dataclass(frozen=True)
class Outcome:
    """What became of a row. Seconds count from its submission, so they include queueing."""

    text: str | None
    """The caption, or if it failed, the model's last words."""
    failure: str | None
    attempts: int
    first_token_seconds: float | None
    """None if the model never answered."""
    seconds: float
    detail: str = ""


@dataclass(frozen=True)
class Lap:
    """One arm's part of one repeat."""

    seconds: float
    work: Work
    peak_bytes: int
    outcomes: list[Outcome]


class Passage(NamedTuple):
    """A prompt, and the tokens that the unquantized model answered with."""

    prompt: list[int]
    answer: list[int]


class Divergence(NamedTuple):
    """Sums over a passage's answer."""

    tokens: int
    kl: float
    same_top: int


class HostMemory(NamedTuple):
    needed: int
    room: int
    """What would be free without this arm."""


class LoadedArm(Protocol):
    """Lives in the arm's process. Arguments and results are pickled."""

    def facts(self) -> Facts: ...

    def warm_up(self, rows: Sequence[Row]) -> None: ...

    def run(self, rows: Sequence[Row]) -> Lap:
        """Rewrite the rows, with nothing remembered from earlier calls."""

    def host_memory(self) -> HostMemory: ...

    def record(self, logits: Path) -> list[Passage]:
        """Store the logits along the last lap's first answers, and return one passage a row."""

    def score(self, passages: Sequence[Passage], logits: Path) -> list[Divergence] | str:
        """Compare with the stored logits, or say why it cannot."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Arm:
    name: str
    engine: EngineArgs

    def load(self, recipe: Recipe, max_attempts: int) -> LoadedArm:
        self.engine.check()
        from recaption.bench.local_arm import LocalArm

        return LocalArm(self.engine, recipe.with_options(seed=self.engine.seed), max_attempts)
