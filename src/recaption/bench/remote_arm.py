"""An arm that is OpenAI-compatible servers, driven as a job drives them."""

import time
from collections.abc import Iterator, Mapping, Sequence

import psutil

from recaption.bench.arm import Facts, HostMemory, Lap, Outcome, Row
from recaption.bench.meter import Work
from recaption.rewrite import Recipe, RemoteArgs, Rewriter
from recaption.rewrite.remote.generator import RemoteGenerator, caveats
from recaption.rewrite.remote_args import refuse_beams

_WARM_UP_ROWS = 16


class RemoteArm:
    def __init__(self, args: RemoteArgs, recipe: Recipe, max_attempts: int) -> None:
        refuse_beams(recipe.sampling.num_beams)
        recipe.checks.budget.load()
        self._recipe, self._max_attempts, self._generator = recipe, max_attempts, RemoteGenerator(args)

    def facts(self) -> Facts:
        request = self._recipe.request({each.name: "text" for each in self._recipe.fields}, attempt=1)
        return Facts("remote", self._generator.software, None, None, None, None, None, caveats(request))

    def warm_up(self, rows: Sequence[Row]) -> None:
        """Backwards, since nothing empties a server's prefix cache before these rows are timed."""
        backwards = (
            {name: " ".join(str(value).split()[::-1]) for name, value in row.sources.items()}
            for row in rows[:_WARM_UP_ROWS]
        )
        list(Rewriter(self._generator, recipe=self._recipe, max_attempts=1).rewrite(backwards))

    def run(self, rows: Sequence[Row]) -> Lap:
        rewriter = Rewriter(self._generator, recipe=self._recipe, max_attempts=self._max_attempts)
        submitted: list[float] = []

        def feed() -> Iterator[Mapping[str, object]]:
            for row in rows:
                submitted.append(time.perf_counter())
                yield row.sources

        start = time.perf_counter()
        outcomes = {
            result.key: Outcome.of(result, None, time.perf_counter() - submitted[result.key])
            for result in rewriter.rewrite(feed())
        }
        return Lap(time.perf_counter() - start, Work(), None, [outcomes[index] for index in range(len(rows))])

    def host_memory(self) -> HostMemory:
        needed = psutil.Process().memory_info().rss
        return HostMemory(needed, psutil.virtual_memory().available + needed)

    def close(self) -> None:
        self._generator.close()
