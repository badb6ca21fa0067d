"""Explains an incident: what happened, whose fault it was, what rtj did, and what it cost.

`explain` works from the incident's fields, and splits its message into the headline, the advice and the evidence. That
relies on a few of the operator's phrases, which are in the patterns below, `_blame_preemption` and `_straggler_action`.
The blame claims no more than the operator knew.
"""

import re
import signal
from dataclasses import dataclass
from typing import NamedTuple

from rtj.api.status import Action, Cause, Incident, IncidentKind
from rtj.text import duration, last_redraw, one_line, plural, safe, sentence

_MAX_ERROR_CHARACTERS = 200
_ERROR = re.compile(r"^(?:\[rank\d+\]: )?((?:[\w.]+\.)?\w*(?:Error|Exception)(?::.*)?)$", re.MULTILINE)
_SAVE_OUTCOME = re.compile(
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

_SIGKILL_EXIT_CODE = 128 + signal.SIGKILL
_CANNOT_RUN_EXIT_CODES = (126, 127)
_MISSED_SAVE = "so training falls back to"


@dataclass(frozen=True)
class Explanation:
    """An incident in words, safe for a terminal but not escaped for HTML. All but `evidence` are single lines.

    The field names are keys of `rtj status -o json`.
    """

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
    if incident.kind not in (IncidentKind.CRASH, IncidentKind.HANG) and (match := _SAVE_OUTCOME.search(message)):
        message, save = message[: match.start()], match[1]
    headline, _, tail = message.partition("\n")
    what, more = one_line(headline), ""
    # After the first sentence comes the advice of the matching error pattern, or what was done about a straggler.
    if (incident.kind is IncidentKind.STRAGGLER or incident.exit_code is not None) and ". " in what:
        first, _, more = what.partition(". ")
        what = f"{first}."
    if incident.kind is IncidentKind.PREEMPTION and what.startswith("Node "):
        what += " That is a notice that the node is being taken away."
    evidence = "\n".join(safe(last_redraw(line)) for line in tail.split("\n")).strip("\n")
    is_straggler, blame = incident.kind is IncidentKind.STRAGGLER, _blame(incident)
    return Explanation(
        title=_title(incident),
        what=_joined(_STACK_OF.sub(r"The stack is rank \1's.", what), _last_error(incident, evidence)),
        fault=one_line(blame.fault),
        action=_joined(
            save,
            _straggler_action(incident, more) if is_straggler else _action_taken(incident),
            _backoff_note(incident),
        ),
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
    plain = "Killed rank" if incident.exit_code == _SIGKILL_EXIT_CODE else TITLES[incident.kind]
    return _CRASH_TITLES.get(incident.cause or Cause.UNKNOWN, plain)


def _last_error(incident: Incident, evidence: str) -> str:
    """Quote the last exception in `evidence`. Not for a killed rank, which may have survived what it printed."""
    errors = _ERROR.findall(evidence) if incident.exit_code not in (None, _SIGKILL_EXIT_CODE) else []
    if not errors:
        return ""
    error = one_line(errors[-1])
    return f'Its last error: "{error[:_MAX_ERROR_CHARACTERS]}{"..." * (len(error) > _MAX_ERROR_CHARACTERS)}".'


def _action_taken(incident: Incident) -> str:
    if incident.action is Action.FAIL:
        return "rtj gave up, and failed the job."
    if incident.action is Action.STOP:
        return "rtj suspended the job."
    if incident.action is Action.REPORT:
        return "rtj only reported it."
    is_done = incident.downtime_seconds is not None
    restarted, replaced = ("restarted", "replaced") if is_done else ("is restarting", "is replacing")
    if incident.replicas is not None:
        return f"rtj {restarted} the job with {plural(incident.replicas, 'pod')}."
    if incident.kind is IncidentKind.RESCALE:
        return f"rtj {restarted} the job at its new size."
    if incident.action is Action.RESTART:
        return f"rtj {restarted} all ranks in the same pods."
    return f"rtj {replaced} the pod, and {restarted.removeprefix('is ')} all ranks."


def _straggler_action(incident: Incident, details: str) -> str:
    """Say what rtj did about a straggler. `details` begins with the plan, which is dropped once carried out."""
    if incident.action is Action.REPORT or incident.step_seconds_before is None:
        return details or _action_taken(incident)
    plan, _, outcome = details.partition(". ")
    if "swap pods" in plan:
        return _joined("rtj swapped its ranks with another pod's, to see if the slowness follows the rank.", outcome)
    if incident.action is Action.REPLACE and incident.replicas is None:
        return _joined(
            f"rtj {'is moving' if incident.downtime_seconds is None else 'moved'} it to another node.", outcome
        )
    return _joined(_action_taken(incident), outcome)


def _backoff_note(incident: Incident) -> str:
    """Say whether the restart counts against backoffLimit."""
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
    steps = f", and {plural(lost, 'step')} to do again" if lost else ", and no step lost"
    return sentence(f"{duration(incident.downtime_seconds)} without training{steps}")


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


class _Blame(NamedTuple):
    """The `culprit`, `fault` and `advice` of an `Explanation`."""

    culprit: str
    fault: str
    advice: str = ""


def _blame(incident: Incident) -> _Blame:
    node = incident.node or "its node"
    if incident.kind is IncidentKind.RESCALE:
        return _Blame("nobody", "Nobody's: it was planned.")
    if incident.kind is IncidentKind.PREEMPTION:
        return _blame_preemption(incident)
    if incident.kind is IncidentKind.STRAGGLER:
        return _blame_straggler(incident, node)
    if incident.kind is IncidentKind.NODE_LOST:
        return _Blame(node, f"The infrastructure's: {node} lost its power or its network.")
    if incident.cause is Cause.NODE and not incident.victim:
        advice = f"Have {node} looked at. `rtj nodes` shows whether jobs avoid it."
        return _Blame(node, f"The infrastructure's: {node} is at fault, not the script.", advice)
    return _blame_hang(incident, node) if incident.kind is IncidentKind.HANG else _blame_crash(incident, node)


def _blame_preemption(incident: Incident) -> _Blame:
    advice = ""
    if _MISSED_SAVE in incident.message:
        advice = "If the notice was too short for a save, raise terminationGracePeriodSeconds, or save more often."
    if "signalled to stop" in incident.message:
        return _Blame(
            "a signal", "Whoever sent the signal: a person, a tool or the script itself, but not rtj.", advice
        )
    return _Blame("the cluster", "Not the job's: the cloud, Kubernetes or a person took the pod away.", advice)


def _blame_straggler(incident: Incident, node: str) -> _Blame:
    if incident.cause is Cause.NODE:
        advice = f"Have {node} looked at: throttling, a bad link or a noisy neighbour."
        return _Blame(node, f"The infrastructure's: {node} is slow, not the script.", advice)
    if incident.cause is Cause.WORKLOAD:
        advice = "Even out the ranks' data or layers. `rtj profile` shows where the time goes."
        return _Blame("the workload", "The job's: that rank has more to do than the others.", advice)
    is_open = incident.action is Action.REPORT or incident.step_seconds_after is not None
    advice = "`rtj profile` shows where that rank's time goes." if is_open else ""
    return _Blame("unknown", "Not proven: the node may be slow, or that rank may have more to do.", advice)


def _blame_hang(incident: Incident, node: str) -> _Blame:
    pause = "If that was only a long pause, set spec.hangs.timeout."
    if incident.rank is None:
        fault = "Unknown: no one rank held up the others, as in a deadlock or a stalled network."
        return _Blame("unknown", fault, f"Check that all ranks call the same collectives in the same order. {pause}")
    fault = f"Rank {incident.rank}'s, but rtj can't tell if the script, its data or {node} made it stop."
    return _Blame(f"rank {incident.rank}", fault, f"Its stack shows where it stopped. {pause}")


def _blame_crash(incident: Incident, node: str) -> _Blame:
    if incident.victim:
        fault = "Unknown: this rank was only a victim, and no other failed first. The network is the likeliest cause."
        return _Blame("unknown", fault, "If it happens again, check the network between the nodes.")
    if incident.cause is Cause.MEMORY:
        return _Blame("the job's memory", "The job's: it needed more memory than it has.", "Ask for more, or use less.")
    if incident.cause is Cause.CODE and incident.exit_code in _CANNOT_RUN_EXIT_CODES:
        return _Blame("the command", "The job's: its command could not be run.", "Check the command against the image.")
    if incident.cause in (Cause.CODE, Cause.WORKLOAD):
        return _Blame("the script", "The script's, or that of a library it calls.", "Fix the error, or it may return.")
    if incident.cause is Cause.PREEMPTION:
        return _blame_preemption(incident)
    if incident.exit_code == _SIGKILL_EXIT_CODE:
        fault = "Unknown: something killed the process, such as a person or the node's OOM killer. It was not rtj."
        return _Blame("unknown", fault, f"If nobody did, look for an OOM kill in the kernel's log on {node}.")
    advice = f"If it happens again only on {node}, suspect the node; if elsewhere too, the script."
    return _Blame("unknown", "Unknown: the script or the hardware could each have caused this.", advice)
