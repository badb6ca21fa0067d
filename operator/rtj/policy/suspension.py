"""`spec.suspend`. By the time that `suspend` is called, the ranks have stopped, and what can be saved is."""

from rtj.api.staffing import Staffing
from rtj.api.status import JobStatus, Phase
from rtj.policy import goodput, incidents, staffing
from rtj.policy.decision import Decision
from rtj.policy.phases import enter
from rtj.policy.situation import Situation


def suspend(situation: Situation, decision: Decision) -> None:
    status = decision.status
    decision.delete += [pod for pod in situation.pods if not pod.deleting]
    if status.phase is Phase.SUSPENDED:
        return
    if status.has_unsaved_snapshot and not status.stored_snapshot_step:
        source = f"the checkpoint of step {status.checkpoint_step}" if status.checkpoint_step else "the start"
        decision.warn("SnapshotsLost", f"The job could not save step {status.step}, and will resume from {source}.")
    incidents.abandon_recovery(status, situation.now)
    goodput.stop_clock(status, situation.now)
    status.start_time, status.replicas, status.spares, status.staffing = None, 0, None, Staffing()
    message = "The job is suspended" + (f", saved at step {status.saved_step}." if status.saved_step else ".")
    enter(status, Phase.SUSPENDED, "Suspended", message, situation.now)
    decision.tell("Suspended", message)


def resume(situation: Situation, decision: Decision) -> None:
    """A new job starts in the same way."""
    status = decision.status
    reason = "Resumed" if status.phase else "Created"
    message = f"Waiting for {situation.job.spec.replicas} pod(s)."
    status.start_time = situation.now
    enter(status, Phase.PENDING, reason, message, situation.now)
    decision.tell(reason, message)


def must_save_first(situation: Situation, status: JobStatus) -> bool:
    """A job that is restarting from a snapshot does so first, and saves it, if it still has all of its pods."""
    if not (status.recovery and status.has_unsaved_snapshot) or status.budget.stepless > 1:
        return False
    if status.template_hash != situation.job.spec.template_hash:
        return False
    if status.live:
        return True
    roster = staffing.roster_of(situation, status)[: situation.job.spec.replicas]
    return all(pod and situation.is_heard(pod) for pod in roster)  # a replacement may never find a node
