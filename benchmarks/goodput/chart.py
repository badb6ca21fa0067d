"""Draws the time that each way lost, by kind of fault."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.goodput.losses import Result

_COLOURS = {"kill": "#0072b2", "preemption": "#e69f00", "poweroff": "#009e73", "hang": "#cc79a7", "slow": "#999999"}


def draw(results: Mapping[str, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.3 + 0.35 * len(results)), layout="constrained")
    axes, ends = figure.subplots(), [0.0] * len(results)
    for kind, colour in _COLOURS.items():
        lost = [sum(loss.seconds for loss in each.losses if loss.kind == kind) for each in results.values()]
        if any(lost):
            bars = axes.barh(list(results), lost, left=ends, color=colour, label=kind)
            ends = [end + seconds for end, seconds in zip(ends, lost, strict=True)]
    axes.bar_label(bars, [f"{each.goodput:.1%}" for each in results.values()], padding=4)
    axes.set(title=title, xlabel="Seconds lost, and the goodput", xlim=(0, 1.12 * max(ends)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)
