"""The headline plot: captions a second in a full batch."""

from recaption.bench.charts import Bar, bar_chart
from recaption.errors import InputError

from .arm import Json
from .summary import TITLES, Figure, figures, machine_text


def plot(comparisons: list[Json]) -> str:
    """The latest comparison of each model and batch workload, on the machine of the latest of all."""
    drawable = [each for each in comparisons if not each["prompts"]["alone"] and len(figures(each)) > 1]
    if not drawable:
        raise InputError("there is nothing to plot: no two engines have run the same batch")
    machine = machine_text(drawable[-1])
    latest = {(each["model"], each["workload"]): each for each in drawable if machine_text(each) == machine}
    bars = []
    for (model, workload), comparison in latest.items():
        found = sorted(figures(comparison), key=lambda figure: (figure.is_bound, -figure.rate))
        group = (
            f"{model.rpartition('/')[2]}, {TITLES[workload]}, {comparison['prompts']['captions']} captions"
        )
        bars += (_bar(figure, found, group) for figure in found)
    return bar_chart("Captions a second", bars, machine)


def _bar(figure: Figure, everyone: list[Figure], group: str) -> Bar:
    text, rates = figure.rate_text(), [figure.captions / seconds for seconds in figure.seconds]
    spread = (min(rates), max(rates)) if len(rates) > 1 and not figure.is_bound else None
    if not figure.is_ours:
        return Bar(figure.label, figure.rate, spread, text, "other", group)
    rival = max((each for each in everyone if not each.is_ours), key=lambda each: each.rate)
    text += f" ({figure.ratio_text(rival)})"
    return Bar(figure.label, figure.rate, spread, text, "ours" if figure.rate > rival.rate else "loss", group)
