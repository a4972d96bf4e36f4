"""The report of a survey of kernels."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from recaption.bench import gemm, machine
from recaption.bench.charts import Bar, Series, bar_chart, line_chart
from recaption.bench.gemm import Gemm
from recaption.bench.kernels import Survey
from recaption.bench.report import NOTHING, Cell, Marked, Report, Section, Table, figure

COMPUTE_BOUND_ROWS = 256
_UNTUNED, _STEADY = 0.1, 0.8
_GIGA, _MICRO = 1e9, 1e-6


def make_report(survey: Survey, model: str) -> Report:
    int8, memory, clock = survey.ceilings.int8, survey.ceilings.memory, survey.clock
    sums = [each for each in survey.gemms if each.shape == gemm.SUM]
    settings = {
        "model": model,
        "kernels": survey.backend.describe(),
        "shapes": {each.name: f"{each.outputs}x{each.inputs}" for each in (*survey.shapes, survey.head)},
        "cycled_bytes": clock.cold_bytes,
        "cuda_graphs": clock.graphs,
    }
    data = machine.describe_machine(machine.card_name(clock.device)) | {
        "settings": settings,
        "ceilings": {
            "int8_operations_per_second": asdict(int8) | {"best": int8.best},
            "memory_bytes_per_second": asdict(memory) | {"best": memory.best},
        },
        "gemms": [asdict(each) | _shares(survey, each) for each in survey.gemms],
        "other_kernels": list(map(asdict, survey.others)),
    }
    ceilings = [
        [name, each.method, figure(each.best, _GIGA), figure(min(each.readings), _GIGA)]
        for name, each in (("int8, GOP/s", int8), ("Memory, GB/s", memory))
    ]
    how = (
        f"Weights are cycled through {clock.cold_bytes >> 20:,} MiB, so they come from memory. "
        "Our kernels include scaling, the gate and the residual sum; torch's are the bare product. "
        "A time is the median of its readings."
    )
    by_shape = sorted(
        (each for each in survey.gemms if each.shape != gemm.SUM), key=lambda each: each.shape == "head"
    )
    sections = [
        Section(
            f"Ceilings, from {len(int8.readings)} readings",
            table=Table(["Ceiling", "Measured by", "Best", "Worst"], ceilings, 2),
        ),
        Section(
            "GEMMs, summed over a layer's shapes",
            how,
            _gemm_table(survey, sums, False),
            _charts(survey, sums),
        ),
        Section(
            "Other kernels",
            "Their data may be in the caches, and so come faster than memory.",
            _others_table(survey),
        ),
        Section("GEMMs, shape by shape", table=_gemm_table(survey, by_shape, True), in_terminal=False),
    ]
    title = f"{model}: {survey.backend.describe()}"
    return Report(title, data, list(_findings(survey, sums)), sections, list(_notes(survey, sums)))


def _notes(survey: Survey, sums: Sequence[Gemm]) -> Iterator[str]:
    int8 = survey.ceilings.int8
    theirs = [each for each in sums if each.kind == gemm.INT_MM and each.rows >= COMPUTE_BOUND_ROWS]
    if theirs and max(each.operations_per_second for each in theirs) < _UNTUNED * int8.best:
        yield f"{gemm.INT_MM} stays under {_UNTUNED:.0%} of the ceiling here, so beating it says little."
    if any(each.kind in gemm.OURS and each.operations_per_second > int8.best for each in sums):
        yield "The int8 ceiling can be passed: without VNNI, sums in 16 bits take fewer instructions."
    if (share := min(int8.readings) / int8.best) < _STEADY:
        yield f"The int8 ceiling's worst reading is {share:.0%} of its best: the machine was not steady."


def _shares(survey: Survey, each: Gemm) -> dict[str, Any]:
    return {
        "share_of_int8_ceiling": each.operations_per_second / survey.ceilings.int8.best,
        "share_of_memory_bandwidth": each.bytes_per_second / survey.ceilings.memory.best,
    }


def _against(survey: Survey, ours: Gemm, peer: str) -> float | None:
    """How many times as fast as the peer we are."""
    same = (
        each for each in survey.gemms if (each.kind, each.shape, each.rows) == (peer, ours.shape, ours.rows)
    )
    return next((each.seconds / ours.seconds for each in same if ours.kind in gemm.OURS), None)


def _findings(survey: Survey, sums: Sequence[Gemm]) -> Iterator[Marked]:
    for kind in gemm.OURS:
        its, parts = [each for each in sums if each.kind == kind], []
        if large := [each.operations_per_second for each in its if each.rows >= COMPUTE_BOUND_ROWS]:
            share = min(large) / survey.ceilings.int8.best
            parts.append(f"{share:.1%} of the int8 ceiling or more from {COMPUTE_BOUND_ROWS} rows")
        parts += [
            f"{each.bytes_per_second / survey.ceilings.memory.best:.1%} of memory bandwidth at one row"
            for each in its
            if each.rows == 1
        ]
        if parts:
            yield Marked(f"{kind}: {', and '.join(parts)}.")
        for peer in gemm.peers(survey.clock.device):
            ratios = ((each.rows, _against(survey, each, peer)) for each in its)
            if lost := [f"{rows:,} ({ratio:.2f}x)" for rows, ratio in ratios if ratio and ratio < 1]:
                yield Marked(f"{kind} is slower than {peer} at these row counts: {', '.join(lost)}.", "loss")


def _gemm_table(survey: Survey, records: Sequence[Gemm], with_shapes: bool) -> Table:
    peers = gemm.peers(survey.clock.device)
    rows: list[list[Cell]] = []
    for each in records:
        compute, memory = (f"{share:.0%}" for share in _shares(survey, each).values())
        row: list[Cell] = [
            each.kind,
            *[each.shape] * with_shapes,
            f"{each.rows:,}",
            figure(each.seconds, _MICRO),
        ]
        row += [
            figure(each.operations_per_second, _GIGA),
            compute,
            figure(each.bytes_per_second, _GIGA),
            memory,
        ]
        for ratio in (_against(survey, each, peer) for peer in peers):
            row.append(Marked(f"{ratio:.2f}x", "win" if ratio >= 1 else "loss") if ratio else NOTHING)
        rows.append(row)
    header = [
        "Kernel",
        *["Shape"] * with_shapes,
        "Rows",
        "Microseconds",
        "GOP/s",
        "Of int8",
        "GB/s",
        "Of memory",
    ]
    return Table([*header, *(f"Against {peer}" for peer in peers)], rows, 1 + with_shapes, 2 + with_shapes)


def _others_table(survey: Survey) -> Table:
    rows = []
    for each in survey.others:
        compute = each.operations and each.operations / each.seconds
        row = [each.kernel, each.case, figure(each.seconds, _MICRO), figure(compute, _GIGA)]
        row.append(f"{compute / survey.ceilings.int8.best:.0%}" if compute else NOTHING)
        traffic = each.bytes / each.seconds
        rows.append([*row, figure(traffic, _GIGA), f"{traffic / survey.ceilings.memory.best:.0%}"])
    return Table(["Kernel", "Case", "Microseconds", "GOP/s", "Of int8", "GB/s", "Of memory"], rows, 2, 2)


def _charts(survey: Survey, sums: Sequence[Gemm]) -> list[str]:
    series = [
        Series(kind, [(each.rows, each.operations_per_second / _GIGA) for each in sums if each.kind == kind])
        for kind in dict.fromkeys(each.kind for each in sums)
    ]
    ceiling = [(rows, survey.ceilings.int8.best / _GIGA) for rows in {each.rows for each in sums}]
    charts = [
        line_chart("GOP/s", [*series, Series("int8 ceiling", ceiling, dashed=True)], "Rows", log_x=True)
    ]
    bars = [
        Bar(each.kind, each.bytes_per_second / _GIGA, colour="ours" if each.kind in gemm.OURS else "other")
        for each in sums
        if each.rows == 1
    ]
    if bars:
        subtitle = "The dashed line is the memory's bandwidth. 4-bit weights are half as many bytes."
        charts.append(
            bar_chart("GB/s of weights at one row", bars, subtitle, survey.ceilings.memory.best / _GIGA)
        )
    return charts
