"""The figures of all of a folder's finished batches."""

from collections.abc import Iterable, Iterator, Sequence

from recaption.bench.canvas import short
from recaption.bench.intervals import percentile
from recaption.bench.rollouts.batch import Timing

PERCENTILES = (50, 90, 95, 99)


def summary_lines(batches: Iterable[tuple[float, list[Timing]]]) -> Iterator[str]:
    seconds, rollouts = 0.0, list[Timing]()
    for its_seconds, its_rollouts in batches:
        seconds += its_seconds
        rollouts += its_rollouts
    if not rollouts:
        return
    tokens = sum(each.tokens for each in rollouts)
    yield (
        f"Rollouts: {len(rollouts):,}, of {tokens:,} tokens in {seconds:,.2f} s: "
        f"{tokens / seconds:,.2f} tokens/s, {len(rollouts) / seconds:,.2f} rollouts/s."
    )
    cut_off, retried = sum(each.cut_off for each in rollouts), sum(each.tries > 1 for each in rollouts)
    yield f"Cut off at --max_dec_len or the context: {cut_off:,}. Tried more than once: {retried:,}."
    measures: dict[str, Sequence[float]] = {
        "Time to first token, s": [each.first_token_seconds for each in rollouts],
        "Time a later token, ms": [
            1000 * (each.seconds - each.first_token_seconds) / (each.tokens - 1)
            for each in rollouts
            if each.tokens > 1
        ],
        "Latency, s": [each.seconds for each in rollouts],
        "Length, tokens": [each.tokens for each in rollouts],
    }
    yield ""
    yield _row("", ["mean", *(f"p{percent}" for percent in PERCENTILES), "max"])
    for label, values in measures.items():
        if values:
            figures = [sum(values) / len(values), *(percentile(values, each) for each in (*PERCENTILES, 100))]
            yield _row(label, map(short, figures))


def _row(label: str, cells: Iterable[str]) -> str:
    return f"{label:<24}" + "".join(f" {cell:>9}" for cell in cells)
