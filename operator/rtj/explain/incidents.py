"""An incident, in plain words."""

import re
from dataclasses import dataclass

from rtj.api.status import Action, Cause, Incident, IncidentKind
from rtj.explain.blame import KILLED, blame_for
from rtj.explain.text import count, duration, last_drawn, one_line, safe, sentence, without_brackets

_MAX_ERROR_CHARACTERS = 200
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?((?:[\w.]+\.)?\w*(?:Error|Exception)(?::.*)?)$", re.MULTILINE)
_SAVE = re.compile(
    r" (All ranks saved at step \d+\.|The script resumes by its own logic\.|"
    r"rtj can't tell whether the script saved\.|The ranks [^\n.]+ falls back to [^\n.]+\.)$"
)
_UNKNOWN_LOSS = " rtj can't tell how many steps were lost."
_STACK_OF = re.compile(r"Rank (\d+) is at:$")
TITLES = {
    IncidentKind.CRASH: "Crash",
    IncidentKind.PREEMPTION: "Preemption",
    IncidentKind.NODE_LOST: "Lost node",
    IncidentKind.NODE_UNHEALTHY: "Faulty node",
    IncidentKind.HANG: "Hang",
    IncidentKind.STRAGGLER: "Slow rank",
    IncidentKind.RESCALE: "Resize",
}
_CRASH_TITLES = {Cause.CODE: "Script error", Cause.MEMORY: "Memory shortage"}


@dataclass(frozen=True)
class Explanation:
    """Plain text, safe for a terminal. HTML has yet to be escaped. All but `evidence` are single lines."""

    title: str  # two or three words: "Script error"
    what: str  # sentences, like the next three
    fault: str
    action: str
    cost: str
    culprit: str  # `fault` in a word or two, for tables: "the script", "node3", "nobody"
    advice: str  # what the user might do; often empty
    evidence: str  # the last lines of output, or a stack; may be empty


def explain(incident: Incident) -> Explanation:
    message, save = incident.message, ""
    if incident.kind not in (IncidentKind.CRASH, IncidentKind.HANG) and (match := _SAVE.search(message)):
        message, save = message[: match.start()], match[1]
    headline, _, tail = message.partition("\n")
    what, more = without_brackets(one_line(headline)).replace(" 1 rank wait ", " 1 rank waits "), ""
    # After the first sentence comes the advice of the error's pattern, or the story of a straggler's move.
    if (incident.kind is IncidentKind.STRAGGLER or incident.exit_code is not None) and ". " in what:
        first, _, more = what.partition(". ")
        what = f"{first}."
    if incident.kind is IncidentKind.PREEMPTION and what.startswith("Node "):
        what += " That is a notice that the node is being taken away."
    evidence = "\n".join(safe(last_drawn(line)) for line in tail.split("\n")).strip("\n")
    is_straggler, blame = incident.kind is IncidentKind.STRAGGLER, blame_for(incident)
    return Explanation(
        title=_title(incident),
        what=_joined(_STACK_OF.sub(r"The stack is rank \1's.", what), _last_error(incident, evidence)),
        fault=one_line(blame.fault),
        action=_joined(save, _move(incident, more) if is_straggler else _deed(incident), _charge(incident)),
        cost=_cost(incident),
        culprit=one_line(blame.culprit),
        advice=one_line(blame.advice if is_straggler else more or blame.advice),
        evidence=evidence,
    )


def _title(incident: Incident) -> str:
    if incident.kind is not IncidentKind.CRASH:
        return TITLES[incident.kind]
    if incident.victim:
        return "Lost connection"
    plain = "Killed rank" if incident.exit_code == KILLED else TITLES[incident.kind]
    return _CRASH_TITLES.get(incident.cause or Cause.UNKNOWN, plain)


def _last_error(incident: Incident, evidence: str) -> str:
    """A rank that was killed may have survived the errors that it printed before."""
    errors = _ERROR.findall(evidence) if incident.exit_code not in (None, KILLED) else []
    if not errors:
        return ""
    error = one_line(errors[-1])
    return f'Its last error: "{error[:_MAX_ERROR_CHARACTERS]}{"..." * (len(error) > _MAX_ERROR_CHARACTERS)}".'


def _deed(incident: Incident) -> str:
    if incident.action is Action.FAIL:
        return "rtj gave up, and failed the job."
    if incident.action is Action.STOP:
        return "rtj suspended the job."
    if incident.action is Action.REPORT:
        return "rtj only reported it."
    is_done = incident.downtime_seconds is not None
    restarted, replaced = ("restarted", "replaced") if is_done else ("is restarting", "is replacing")
    if incident.replicas is not None:
        return f"rtj {restarted} the job with {count(incident.replicas, 'pod')}."
    if incident.kind is IncidentKind.RESCALE:
        return f"rtj {restarted} the job at its new size."
    if incident.action is Action.RESTART:
        return f"rtj {restarted} all ranks in the same pods."
    return f"rtj {replaced} the pod, and {restarted.removeprefix('is ')} all ranks."


def _move(incident: Incident, story: str) -> str:
    """The story begins with what was planned, which is no news once it has been done."""
    if incident.action is Action.REPORT or incident.step_seconds_before is None:
        return story or _deed(incident)
    plan, _, outcome = story.partition(". ")
    if "swap pods" in plan:
        return _joined("rtj swapped its ranks with another pod's, to see if the slowness follows the rank.", outcome)
    if incident.action is Action.REPLACE and incident.replicas is None:
        return _joined(
            f"rtj {'is moving' if incident.downtime_seconds is None else 'moved'} it to another node.", outcome
        )
    return _joined(_deed(incident), outcome)


def _charge(incident: Incident) -> str:
    if incident.counted:
        return "That counts against the job's backoffLimit."
    is_restart = incident.action in (Action.RESTART, Action.REPLACE)
    if not is_restart or incident.kind in (IncidentKind.RESCALE, IncidentKind.STRAGGLER):
        return ""
    if incident.kind in (IncidentKind.CRASH, IncidentKind.HANG) and incident.cause is not Cause.NODE:
        return "That does not count against backoffLimit: it may not have been the job's fault, or a rule says so."
    return "That does not count against backoffLimit."


def _cost(incident: Incident) -> str:
    before, lost = incident.step_seconds_before, incident.steps_lost
    if incident.action is Action.FAIL:
        return "The job ended here."
    if incident.kind is IncidentKind.STRAGGLER and before is None:
        return "No pause, but every step waits for the slow rank."
    if incident.downtime_seconds is None:
        return "The time until the job is resumed." if incident.action is Action.STOP else "Not known yet."
    if lost is None:
        return sentence(f"{duration(incident.downtime_seconds)} without training") + _UNKNOWN_LOSS
    steps = f", and {count(lost, 'step')} to do again" if lost else ", and no step lost"
    return sentence(f"{duration(incident.downtime_seconds)} without training{steps}")


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))
