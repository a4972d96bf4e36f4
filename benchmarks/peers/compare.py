"""The order in which engines run, and when a slow peer is stopped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .engines import OURS, Engine
from .measure import Run, measure
from .workloads import Workload


@dataclass(frozen=True)
class Patience:
    """When to stop a peer that has not finished a batch. Its rate is then known only from above."""

    stop_slower: bool = False  # Once another peer has finished in less time.
    stop_at: float = math.inf  # Once it has taken this many times as long as we did.

    def limit(self, earlier: Sequence[Run]) -> float:
        for_peers = 1 if self.stop_slower else math.inf
        finished = (run for run in earlier if run.finished)
        limits = (run.seconds * (self.stop_at if run.engine == OURS else for_peers) for run in finished)
        return min(limits, default=math.inf)


def take_turns(
    engines: Sequence[Engine],
    workload: Workload,
    threads: int,
    patience: Patience,
    on_run: Callable[[Run], None],
) -> None:
    """One run of each engine, in the order given. Ours must be first, if it is among them."""
    if workload.alone:  # Turns of one caption each, which the machine's drift cannot tell apart.
        for run in measure(engines, workload, threads):
            on_run(run)
        return
    runs: list[Run] = []
    for engine in engines:
        runs += measure([engine], workload, threads, patience.limit(runs))
        on_run(runs[-1])
