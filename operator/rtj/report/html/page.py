"""Renders the report from the templates, and works out its summary: the state, the incidents and the culprits.

The page has no script, and its content security policy allows nothing but its own style sheet. Every value is escaped
for HTML and passed through `rtj.text.safe`, since much of the text comes from the job.
"""

import base64
import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from rtj import text
from rtj.api.status import MAX_INCIDENTS, JobStatus, Phase
from rtj.report import job_state
from rtj.report.html import charts, formats
from rtj.report.html.charts import timeline_of
from rtj.report.html.costs import costs_of, devices_of
from rtj.report.html.record import JobRecord, NumberedIncident, count_kind
from rtj.report.job_view import JobView
from rtj.text import listing, one_line, plural

_MAX_UNFOLDED = 10
_COSTLIEST = 3

_MAX_SEPARATE_CULPRITS = 2


def render(view: JobView) -> str:
    """Return the whole page."""
    job, now = view.job, view.now
    record = JobRecord.of(job, view.history, now)
    times = charts.Scale(record.start, max(record.end, record.start + 1))
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    is_long = len(record.entries) > _MAX_UNFOLDED
    costliest = record.costliest(_COSTLIEST) if is_long else []
    template = _environment().get_template("page.html")
    return template.render(
        job=job,
        status=job.status,
        record=record,
        now=now,
        summary=summary_of(record),
        reasons=[each for each in job_state.reasons(view) if each[0] != "Now"],  # stale by the time it is read
        costs=costs_of(record),
        timeline=timeline_of(record, times),
        heat_map=charts.heat_map_of(record, times),
        lows=charts.lowest_scores(record),
        time_ticks={width.name: charts.time_ticks(times, width.most_ticks) for width in charts.WIDTHS},
        days=_by_day(record.entries),
        costliest=costliest,
        unfolded={each.number for each in ([*costliest, record.entries[-1]] if is_long else record.entries)},
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "amount": formats.amount,
        "clock": formats.clock,
        "plural": text.plural,
        "count_kind": count_kind,
        "duration": text.duration,
        "day_and_time": formats.day_and_time,
        "percent": formats.percent,
        "period": formats.period,
        "shade": charts.shade_of,
    }
    environment.globals["shades"] = charts.SHADES
    return environment


def _printable(value: object) -> object:
    """Spell out the characters that hide or reorder text, which HTML escaping leaves alone."""
    return text.safe(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _by_day(entries: list[NumberedIncident]) -> dict[str, list[NumberedIncident]]:
    days: dict[str, list[NumberedIncident]] = {}
    for entry in entries:
        days.setdefault(formats.date(entry.incident.time), []).append(entry)
    return days


class CulpritRow(NamedTuple):
    """One row of the table "Whose fault"."""

    name: str
    incidents: int
    downtime: float
    anchor: str  # of its costliest incident
    remark: str = ""


@dataclass(frozen=True)
class PageSummary:
    """The figures at the top of the page."""

    state: str
    size: str
    incidents: int
    may_be_more: bool
    kinds: str
    downtime: float
    steps_lost: int
    culprits: list[CulpritRow]


def summary_of(record: JobRecord) -> PageSummary:
    kinds = Counter(each.incident.kind for each in record.entries)
    for tally in record.earlier:
        kinds[tally.kind] += tally.count
    *most, last = [count_kind(number, kind) for kind, number in kinds.most_common()] or [""]
    return PageSummary(
        state=_state(record.job.status),
        size=_size(record),
        incidents=kinds.total(),
        may_be_more=not record.points and len(record.entries) == MAX_INCIDENTS,
        kinds=f"{', '.join(most)} and {last}" if most else last,
        downtime=sum(each.downtime for each in record.entries) + sum(each.downtime_seconds for each in record.earlier),
        steps_lost=sum(each.incident.steps_lost or 0 for each in record.entries),
        culprits=_culprits(record.entries),
    )


def _state(status: JobStatus) -> str:
    if status.phase is None or (status.phase is Phase.PENDING and not status.attempt):
        return "Not started yet"
    if status.step is None:
        return status.phase.value
    is_short = status.total_steps and status.total_steps > status.step
    return f"{status.phase.value} at step {status.step:,}" + (f" of {status.total_steps:,}" if is_short else "")


def _size(record: JobRecord) -> str:
    spec = record.job.spec
    unit, per_pod = devices_of(spec)
    pods = plural(spec.replicas, "pod") if len(spec.sizes) == 1 else f"{spec.sizes[0]:,} to {spec.replicas:,} pods"
    pods += "" if unit == "pod" else f" of {plural(per_pod, unit)}"
    return listing([pods, plural(spec.spares, "spare")] if spec.spares else [pods])


def _culprits(entries: Sequence[NumberedIncident]) -> list[CulpritRow]:
    """Return the rows, the costliest first. Many nodes share one row, which names the most frequent. So do ranks."""
    kinds: dict[str, dict[str, list[NumberedIncident]]] = {}
    for each in entries:
        kinds.setdefault(_culprit_kind(each), {}).setdefault(each.explanation.culprit, []).append(each)
    culprits = []
    for kind, groups in kinds.items():
        if kind and len(groups) > _MAX_SEPARATE_CULPRITS:
            name, times = max(((name, len(group)) for name, group in groups.items()), key=lambda each: each[1])
            remark = f"Of the {kind}s, {name} was at fault most often: {times} times." if times > 1 else ""
            culprits.append(_culprit_row(plural(len(groups), kind), list(itertools.chain(*groups.values())), remark))
        else:
            culprits += [_culprit_row(name, group) for name, group in groups.items()]
    return sorted(culprits, key=lambda each: (-each.downtime, -each.incidents))


def _culprit_kind(entry: NumberedIncident) -> str:
    """Return "node" or "rank" if the culprit is one, or else ""."""
    kinds = {one_line(entry.incident.node or ""): "node", f"rank {entry.incident.rank}": "rank"}
    return kinds.get(entry.explanation.culprit, "")


def _culprit_row(name: str, entries: Sequence[NumberedIncident], remark: str = "") -> CulpritRow:
    costliest = max(entries, key=lambda each: each.downtime)
    return CulpritRow(name, len(entries), sum(each.downtime for each in entries), costliest.anchor, remark)
