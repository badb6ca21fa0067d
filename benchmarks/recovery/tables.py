"""The results, as Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.recovery.kills import PARTS, Recovery
from benchmarks.recovery.outages import Outage
from benchmarks.recovery.pauses import Pause
from benchmarks.recovery.run import PATIENCE_SECONDS
from benchmarks.tables import markdown

_GAVE_UP = f"gave up after {PATIENCE_SECONDS} s"


def kills(results: dict[str, list[Recovery]], tries: int) -> str:
    totals = {name: [recovery["stepped"] for recovery in recoveries] for name, recoveries in results.items()}
    ours = statistics.median(totals["rtj"]) if totals.get("rtj") else None
    rows = []
    for name, seconds in totals.items():
        cells = ["", "", ""]
        if seconds:
            median = statistics.median(seconds)
            ratio = f"{median / ours:.1f}x" if ours else ""
            cells = [f"{median:.2f} s", f"{min(seconds):.2f} to {max(seconds):.2f} s", ratio]
        rows.append([name, f"{len(seconds)} of {tries}", *cells])
    return markdown(["Way", "Recovered", "Median", "Range", "Against rtj"], rows)


def profile(results: dict[str, list[Recovery]]) -> str:
    rows = []
    for name, recoveries in results.items():
        if recoveries:
            medians = (statistics.median(recovery[part] for recovery in recoveries) for part in PARTS)
            rows.append([name, *(f"{median:.2f}" for median in medians)])
    return markdown(["Median seconds until all ranks had", *PARTS], rows)


def outages(results: dict[str, tuple[list[Outage], int]], with_culprit: bool) -> str:
    """Tabulate each way's outages, beside the number of tries that was asked for."""
    rows = [["Way", "Tries", "Noticed after", "Next step after", "Culprit named"]]
    for name, (made, tries) in results.items():
        noticed, stepped = _spread([each.noticed for each in made]), _spread([each.stepped for each in made])
        named = f"{sum(each.named_culprit for each in made)} of {len(made)}"
        rows.append([name, f"{len(made)} of {tries}", noticed, stepped, named])
    headings, *rows = (row if with_culprit else row[:-1] for row in rows)
    return markdown(headings, rows)


def preemptions(results: dict[str, tuple[list[int], int]]) -> str:
    """Tabulate each way's lost steps, beside the number of tries that was asked for."""
    rows = []
    for name, (losses, tries) in results.items():
        recovered = f"{len(losses)} of {tries}" + (f", then {_GAVE_UP}" if len(losses) < tries else "")
        rows.append([name, recovered, f"{losses.count(0)} of {tries}", str(max(losses, default=""))])
    return markdown(["Way", "Recovered", "Lost no step", "Most steps lost"], rows)


def pauses(results: dict[str, list[Pause]], against: str) -> str:
    rows = []
    medians = {name: statistics.median(pause.seconds for pause in each) for name, each in results.items()}
    for name, each in results.items():
        seconds = [pause.seconds for pause in each]
        spread, lost = f"{min(seconds):.2f} to {max(seconds):.2f} s", sum(pause.steps_lost for pause in each)
        ratio = f"{medians[against] / medians[name]:.1f}" if against in medians else ""
        rows.append([name, str(len(each)), f"{medians[name]:.2f} s", spread, str(lost), ratio])
    return markdown(["What", "Tries", "Median pause", "Range", "Steps lost", "Times shorter"], rows)


def _spread(results: Sequence[float | None]) -> str:
    seconds = [result for result in results if result is not None]
    if not seconds:
        return _GAVE_UP if results else "never trained"
    text = f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
    return text if len(seconds) == len(results) else f"{text}, then {_GAVE_UP}"


def failovers(results: dict[str, list[float]]) -> str:
    rows = [[name, str(len(seconds)), _spread(seconds)] for name, seconds in results.items()]
    return markdown(["The leader", "Tries", "Next step after"], rows)
