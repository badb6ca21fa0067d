"""What `rtj status JOB` prints.

A job as a row of `rtj status`.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from rtj.api.model import Json, format_time
from rtj.api.status import MAX_INCIDENTS, Action, Incident, IncidentKind, Phase
from rtj.plurals import plural
from rtj.report import job_facts, job_state
from rtj.report.incidents import TITLES, explain
from rtj.report.job_state import Fact
from rtj.report.job_view import JobView
from rtj.text import Line, Tone, duration, listing, local_time, one_line, table

_LABEL_WIDTH = 14
_IN_FULL = 5
_IN_BRIEF = 15
_EVIDENCE_LINES = 6

_NONE = "-"


def job_lines(case: JobView, full: bool = False) -> list[Line]:
    lines = [
        Line(job_state.headline(case), job_state.tone(case), 0),
        *_fact_lines(job_state.reasons(case), Tone.STRONG),
    ]
    lines += [Line(), *_fact_lines(job_facts.facts(case)), Line()]
    if not case.incidents:
        return [*lines, Line("No incidents.")]
    lines.append(Line(_incident_summary(case), Tone.STRONG, 0))
    if len(case.incidents) > 1:
        lines.append(Line(_culprits(case), indent=0))
    numbered = list(zip(case.incidents, case.attempts, strict=True))
    split = 0 if full else max(0, len(numbered) - _IN_FULL)
    if split:
        lines += [Line(), *_incident_table(case, case.incidents[:split])]
    for incident, attempt in numbered[split:]:
        lines += [Line(), *_incident_lines(case, incident, attempt, full)]
    return lines


def change_lines(before: JobView, case: JobView, full: bool = False) -> list[Line]:
    """For a pipe, which can't be drawn over: an incident once its cost is known, and a line for any other change."""
    lines: list[Line] = []
    for incident, attempt in zip(case.incidents, case.attempts, strict=True):
        is_settled = incident.downtime_seconds is not None or incident.action in (Action.REPORT, Action.STOP)
        if is_settled and incident not in before.incidents:
            lines += [Line(), *_incident_lines(case, incident, attempt, full), Line()]
    if (brief := _state_line(case)) != _state_line(before):
        lines.append(Line(f"{local_time(case.now, case.now)}  {brief}"))
    return lines


def explanation_json(case: JobView) -> Json:
    incidents = [
        {
            "time": format_time(each.time),
            "attempt": attempt,
            "kind": each.kind.value,
            **dataclasses.asdict(explain(each)),
        }
        for each, attempt in zip(case.incidents, case.attempts, strict=True)
    ]
    left = job_facts.seconds_left(case.status)
    return {
        "state": job_state.state(case),
        "reasons": [text for _, text in job_state.reasons(case)],
        "secondsLeft": None if left is None else round(left),
        "summary": _incident_summary(case),
        "incidents": incidents,
    }


def _incident_summary(case: JobView) -> str:
    incidents, earlier = case.incidents, case.history.earlier_incidents
    if not incidents:
        return "No incidents."
    titles = Counter(explain(each).title.lower() for each in incidents)
    titles.update({TITLES[each.kind].lower(): each.count for each in earlier})
    kinds = listing(
        [f"{number} {title}{_plural_suffix(title) * (number > 1)}" for title, number in titles.most_common()]
    )
    is_cut = len(incidents) == MAX_INCIDENTS and len(case.history.incidents) < MAX_INCIDENTS and not earlier
    text = f"{'The last ' * is_cut}{plural(titles.total(), 'incident')}: {kinds}."
    seconds = sum(each.downtime_seconds or 0 for each in incidents) + sum(each.downtime_seconds for each in earlier)
    if not seconds or titles.total() == 1:
        return text
    steps = sum(each.steps_lost or 0 for each in incidents)
    redone = f", and {'at least ' * bool(earlier)}{plural(steps, 'step')} to do again" if steps else ""
    return f"{text} In all they cost {duration(seconds)} without training{redone}."


def _culprits(case: JobView) -> str:
    tally = Counter(explain(each).culprit for each in case.incidents)
    return f"Whose fault: {listing([f'{culprit} ({number})' for culprit, number in tally.most_common()])}."


def _plural_suffix(title: str) -> str:
    return "es" if title.endswith("sh") else "s"


def _state_line(case: JobView) -> str:
    texts = [job_facts.progress(case), *(text for _, text in job_state.reasons(case))]
    return one_line(f"{job_state.state(case)}. {' '.join(texts)}")


def _fact_lines(facts: Iterable[Fact], tone: Tone = Tone.PLAIN) -> Iterator[Line]:
    for label, text in facts:
        if text:
            yield Line(f"  {label}:".ljust(_LABEL_WIDTH) + one_line(text), tone, _LABEL_WIDTH)


def _incident_table(case: JobView, incidents: list[Incident]) -> Iterator[Line]:
    rows = [["WHEN", "WHAT", "FAULT", "COST"]]
    for incident in incidents[-_IN_BRIEF:]:
        words = explain(incident)
        rows.append([local_time(incident.time, case.now), words.title, words.culprit, words.cost.rstrip(".")])
    left_out = f", less {len(incidents) - _IN_BRIEF} still earlier" if len(incidents) > _IN_BRIEF else ""
    yield Line(f"The earlier ones{left_out} (--full explains them all):")
    yield from (Line(f"  {row}") for row in table(rows))


def _incident_lines(case: JobView, incident: Incident, attempt: int, full: bool) -> Iterator[Line]:
    words = explain(incident)
    when = f"{local_time(incident.time, case.now)}, {duration(case.now - incident.time)} ago"
    tone = (
        Tone.STRONG
        if incident.kind is IncidentKind.RESCALE
        else Tone.BAD
        if incident.action is Action.FAIL
        else Tone.WARY
    )
    yield Line(f"{words.title} in attempt {attempt} ({when})", tone, 0)
    facts = ("What", words.what), ("Fault", words.fault), ("Action", words.action), ("Cost", words.cost)
    yield from _fact_lines([*facts, ("To do", words.advice)])
    evidence = words.evidence.split("\n") if words.evidence else []
    shown = evidence if full else evidence[-_EVIDENCE_LINES:]
    if shown:
        what = "Its stack" if incident.kind is IncidentKind.HANG else "Its last lines"
        cut = f" ({len(shown)} of {len(evidence)}; --full shows all)" if len(shown) < len(evidence) else ""
        yield Line(f"  {what}{cut}:")
        yield from (Line(f"    | {line}", Tone.FAINT) for line in shown)


def list_header(with_namespace: bool) -> list[str]:
    return ["NAMESPACE"] * with_namespace + ["NAME", "STATE", "PODS", "STEP", "LEFT", "GOODPUT", "NOTE", "AGE"]


def list_row(case: JobView, with_namespace: bool, is_deleted: bool = False) -> list[str]:
    status, left = case.status, job_facts.seconds_left(case.status)
    step = f"{status.step}/{status.total_steps}" if status.total_steps else str(status.step)
    return [case.job.namespace] * with_namespace + [
        case.job.name,
        "Deleted" if is_deleted else job_state.state(case),
        f"{status.replicas if status.live else 0}/{case.job.spec.replicas}",
        _NONE if status.step is None else step,
        _age(left) if left else _NONE,
        _NONE if status.goodput is None else f"{status.goodput:.0%}",
        _note(case),
        _age(case.now - case.created_at),
    ]


def _note(case: JobView) -> str:
    status = case.status
    if status.phase is Phase.FAILED and case.condition:
        return case.condition.reason
    if status.waiting:
        return status.waiting.reason
    if not status.incidents:
        return _NONE
    return f"{explain(status.incidents[-1]).title} {_age(case.now - status.incidents[-1].time)} ago"


def _age(seconds: float) -> str:
    """As kubectl writes ages."""
    return duration(round(seconds)).replace(" ", "").replace("min", "m")
