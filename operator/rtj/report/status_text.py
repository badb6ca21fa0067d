"""Lays out what `rtj status` prints: one job in full, the changes of a watched job, and the rows of the job list."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from rtj.api.model import Json, format_time
from rtj.api.status import MAX_INCIDENTS, Action, Incident, IncidentKind, Phase
from rtj.report import job_facts, job_state
from rtj.report.incidents import TITLES, explain
from rtj.report.job_state import Fact
from rtj.report.job_view import JobView
from rtj.text import Line, Tone, duration, listing, local_time, one_line, plural, table

_LABEL_WIDTH = 14
_MAX_EXPLAINED = 5
_MAX_IN_TABLE = 15
_EVIDENCE_LINES = 6

_NONE = "-"


def job_lines(view: JobView, full: bool = False) -> list[Line]:
    """Return the whole description of a job. Without `full`, only the last incidents are explained."""
    lines = [
        Line(job_state.headline(view), job_state.tone(view), 0),
        *_fact_lines(job_state.reasons(view), Tone.STRONG),
    ]
    lines += [Line(), *_fact_lines(job_facts.facts(view)), Line()]
    if not view.incidents:
        return [*lines, Line("No incidents.")]
    lines.append(Line(_incident_summary(view), Tone.STRONG, 0))
    if len(view.incidents) > 1:
        lines.append(Line(_culprits(view), indent=0))
    numbered = list(zip(view.incidents, view.attempts, strict=True))
    split = 0 if full else max(0, len(numbered) - _MAX_EXPLAINED)
    if split:
        lines += [Line(), *_incident_table(view, view.incidents[:split])]
    for incident, attempt in numbered[split:]:
        lines += [Line(), *_incident_lines(view, incident, attempt, full)]
    return lines


def change_lines(before: JobView, view: JobView, full: bool = False) -> list[Line]:
    """Return what to add to a pipe, which can't be redrawn: each incident whose cost is now known, and a state line."""
    lines: list[Line] = []
    for incident, attempt in zip(view.incidents, view.attempts, strict=True):
        is_final = incident.downtime_seconds is not None or incident.action in (Action.REPORT, Action.STOP)
        if is_final and incident not in before.incidents:
            lines += [Line(), *_incident_lines(view, incident, attempt, full), Line()]
    if (brief := _state_line(view)) != _state_line(before):
        lines.append(Line(f"{local_time(view.now, view.now)}  {brief}"))
    return lines


def explanation_json(view: JobView) -> Json:
    """Return the value of the key `explanation` in `rtj status JOB -o json`."""
    incidents = [
        {
            "time": format_time(each.time),
            "attempt": attempt,
            "kind": each.kind.value,
            **dataclasses.asdict(explain(each)),
        }
        for each, attempt in zip(view.incidents, view.attempts, strict=True)
    ]
    left = job_facts.seconds_left(view.status)
    return {
        "state": job_state.state(view),
        "reasons": [text for _, text in job_state.reasons(view)],
        "secondsLeft": None if left is None else round(left),
        "summary": _incident_summary(view),
        "incidents": incidents,
    }


def _incident_summary(view: JobView) -> str:
    incidents, earlier = view.incidents, view.history.earlier_incidents
    if not incidents:
        return "No incidents."
    titles = Counter(explain(each).title.lower() for each in incidents)
    titles.update({TITLES[each.kind].lower(): each.count for each in earlier})
    kinds = listing(
        [f"{number} {title}{_plural_suffix(title) * (number > 1)}" for title, number in titles.most_common()]
    )
    is_cut = len(incidents) == MAX_INCIDENTS and len(view.history.incidents) < MAX_INCIDENTS and not earlier
    text = f"{'The last ' * is_cut}{plural(titles.total(), 'incident')}: {kinds}."
    seconds = sum(each.downtime_seconds or 0 for each in incidents) + sum(each.downtime_seconds for each in earlier)
    if not seconds or titles.total() == 1:
        return text
    steps = sum(each.steps_lost or 0 for each in incidents)
    redone = f", and {'at least ' * bool(earlier)}{plural(steps, 'step')} to do again" if steps else ""
    return f"{text} In all they cost {duration(seconds)} without training{redone}."


def _culprits(view: JobView) -> str:
    tally = Counter(explain(each).culprit for each in view.incidents)
    return f"Whose fault: {listing([f'{culprit} ({number})' for culprit, number in tally.most_common()])}."


def _plural_suffix(title: str) -> str:
    return "es" if title.endswith("sh") else "s"


def _state_line(view: JobView) -> str:
    texts = [job_facts.progress(view), *(text for _, text in job_state.reasons(view))]
    return one_line(f"{job_state.state(view)}. {' '.join(texts)}")


def _fact_lines(facts: Iterable[Fact], tone: Tone = Tone.PLAIN) -> Iterator[Line]:
    for label, text in facts:
        if text:
            yield Line(f"  {label}:".ljust(_LABEL_WIDTH) + one_line(text), tone, _LABEL_WIDTH)


def _incident_table(view: JobView, incidents: list[Incident]) -> Iterator[Line]:
    rows = [["WHEN", "WHAT", "FAULT", "COST"]]
    for incident in incidents[-_MAX_IN_TABLE:]:
        explanation = explain(incident)
        rows.append(
            [local_time(incident.time, view.now), explanation.title, explanation.culprit, explanation.cost.rstrip(".")]
        )
    left_out = f", without the first {len(incidents) - _MAX_IN_TABLE}" if len(incidents) > _MAX_IN_TABLE else ""
    yield Line(f"The earlier ones{left_out} (--full explains them all):")
    yield from (Line(f"  {row}") for row in table(rows))


def _incident_lines(view: JobView, incident: Incident, attempt: int, full: bool) -> Iterator[Line]:
    explanation = explain(incident)
    when = f"{local_time(incident.time, view.now)}, {duration(view.now - incident.time)} ago"
    tone = (
        Tone.STRONG
        if incident.kind is IncidentKind.RESCALE
        else Tone.BAD
        if incident.action is Action.FAIL
        else Tone.WARNING
    )
    yield Line(f"{explanation.title} in attempt {attempt} ({when})", tone, 0)
    facts = (
        ("What", explanation.what),
        ("Fault", explanation.fault),
        ("Action", explanation.action),
        ("Cost", explanation.cost),
    )
    yield from _fact_lines([*facts, ("To do", explanation.advice)])
    evidence = explanation.evidence.split("\n") if explanation.evidence else []
    shown = evidence if full else evidence[-_EVIDENCE_LINES:]
    if shown:
        what = "Its stack" if incident.kind is IncidentKind.HANG else "Its last lines"
        cut = f" ({len(shown)} of {len(evidence)}; --full shows all)" if len(shown) < len(evidence) else ""
        yield Line(f"  {what}{cut}:")
        yield from (Line(f"    | {line}", Tone.FAINT) for line in shown)


def list_header(with_namespace: bool) -> list[str]:
    return ["NAMESPACE"] * with_namespace + ["NAME", "STATE", "PODS", "STEP", "LEFT", "GOODPUT", "NOTE", "AGE"]


def list_row(view: JobView, with_namespace: bool, is_deleted: bool = False) -> list[str]:
    """Return the job's cells under `list_header`."""
    status, left = view.status, job_facts.seconds_left(view.status)
    step = f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
    return [view.job.namespace] * with_namespace + [
        view.job.name,
        "Deleted" if is_deleted else job_state.state(view),
        f"{status.replicas if status.live else 0}/{view.job.spec.replicas}",
        _NONE if status.step is None else step,
        _age(left) if left else _NONE,
        _NONE if status.goodput is None else f"{status.goodput:.0%}",
        _note(view),
        _age(view.now - view.created_at),
    ]


def _note(view: JobView) -> str:
    status = view.status
    if status.phase is Phase.FAILED and view.condition:
        return view.condition.reason
    if status.waiting:
        return status.waiting.reason
    if not status.incidents:
        return _NONE
    return f"{explain(status.incidents[-1]).title} {_age(view.now - status.incidents[-1].time)} ago"


def _age(seconds: float) -> str:
    """Format seconds as kubectl writes ages, such as 3m5s."""
    return duration(round(seconds)).replace(" ", "").replace("min", "m")
