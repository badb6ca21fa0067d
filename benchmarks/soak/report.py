"""Formats the soak's result as Markdown."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.soak import schedule
from benchmarks.soak.checks import Life, levels
from benchmarks.tables import markdown


class Outcome(NamedTuple):
    kind: str
    has_succeeded: bool
    was_resized: bool
    starts: int
    commits: int
    incidents: list[str]


def faults(hits: Sequence[str]) -> str:
    rows = [[kind, str(hits.count(kind))] for kind in schedule.KINDS]
    return markdown(["Fault", "Hits"], [*rows, ["In all", str(len(hits))]])


def jobs(outcomes: Sequence[Outcome]) -> str:
    rows = []
    for kind in sorted({each.kind for each in outcomes}):
        counts = [(1, o.has_succeeded, o.was_resized, o.starts, o.commits) for o in outcomes if o.kind == kind]
        rows.append([kind, *(str(sum(column)) for column in zip(*counts, strict=True))])
    table = markdown(["Kind of job", "Jobs", "Succeeded", "Resized", "Starts of training", "Commits seen"], rows)
    incidents = Counter(kind for each in outcomes for kind in each.incidents).most_common()
    return f"{table}\n\nIncidents in their statuses: {', '.join(f'{n} {kind}' for kind, n in incidents) or 'none'}."


def memory(lives: Sequence[Life]) -> str:
    """Every operator that lived long enough to be judged, and the sidecar that grew most."""
    judged = [(life, *found) for life in lives if (found := levels(life))]
    sidecars = sorted((each for each in judged if each[0].role == "sidecar"), key=lambda each: each[2] - each[1])
    shown = [each for each in judged if each[0].role != "sidecar"] + sidecars[-1:]
    rows = [
        [f"The {life.role} in {life.pod}", f"{life.seconds:.0f} s", f"{early:.1f} MiB", f"{late:.1f} MiB"]
        for life, early, late in shown
    ]
    table = markdown(["Process", "Watched for", "Second quarter", "Last quarter"], rows)
    return f"{table}\n\nOf {len(sidecars)} sidecars that were judged, that one grew most." if sidecars else table


def checks(failures: Mapping[str, Sequence[str]]) -> str:
    lines = []
    for check, found in failures.items():
        lines += [f"- {'FAILED' if found else 'ok'}: {check}", *(f"  - {each}" for each in found)]
    return "\n".join([*lines, "", "The soak FAILED." if any(failures.values()) else "The soak passed."])
