"""A restart that a user asks for. It is no fault, so it has no incident and costs no retry."""

from collections.abc import Sequence

from rtj.api.status import JobStatus, Phase
from rtj.policy import stopping
from rtj.policy.decision import Decision
from rtj.policy.notices import Notice, fault_of_notice
from rtj.policy.phases import enter
from rtj.policy.situation import Situation

REASON, HEADLINE = "Requested", "A user asked for a restart."


def note_outlook(situation: Situation, status: JobStatus) -> None:
    """So that users can be told beforehand whether a stop would save."""
    if stepping := [each for each in situation.progresses(status.attempt) if each.latest]:
        status.saves_on_stop = any(each.saves_on_stop for each in stepping)


def begin_if_asked(situation: Situation, decision: Decision, notices: Sequence[Notice]) -> None:
    """A stop that is under way for another reason meets the request too."""
    status, request = decision.status, situation.job.restart_request
    live = status.live
    assert live
    if request is None or request.attempt != status.attempt or situation.job.spec.suspend:
        return
    if live.stop is None:
        if not (request.at_once or situation.runs(status.attempt)):
            return  # a new operator has yet to hear whether the script can save
        how = "Ending the ranks without a save" if request.at_once else "Asking the ranks to save and stop"
        decision.tell("RestartRequested", f"{HEADLINE} {how}.")
        # A pod that has to move does so now, and its incident says why.
        stopping.begin(situation, decision, live, fault_of_notice(situation, status, notices[0]) if notices else None)
    assert live.stop
    if request.at_once:
        live.stop.deadline = min(live.stop.deadline, situation.now)


def follow_stop(situation: Situation, status: JobStatus, outcome: str) -> None:
    """Call this when a stop without an incident has ended the attempt."""
    request = situation.job.restart_request
    if request and request.attempt == status.attempt and not situation.job.spec.suspend:
        enter(status, Phase.RESTARTING, REASON, f"{HEADLINE} {outcome}".rstrip(), situation.now)
