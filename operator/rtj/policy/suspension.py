"""`spec.suspend`. By the time that `suspend` is called, the ranks have stopped, and what can be saved is."""

from rtj.api.policy_state import SchedulingState
from rtj.api.status import JobStatus, Phase
from rtj.policy import incidents, pods, time_accounting
from rtj.policy.decision import Decision, set_phase
from rtj.policy.observed_state import ObservedState


def suspend(observed: ObservedState, decision: Decision) -> None:
    status = decision.status
    decision.delete += [pod for pod in observed.pods if not pod.deleting]
    if status.phase is Phase.SUSPENDED:
        return
    if status.has_unsaved_snapshot and not status.stored_snapshot_step:
        source = f"the checkpoint of step {status.checkpoint_step}" if status.checkpoint_step else "the start"
        decision.warn("SnapshotsLost", f"The job could not save step {status.step}, and will resume from {source}.")
    incidents.abandon_recovery(status, observed.now)
    time_accounting.stop_clock(status, observed.now)
    status.start_time, status.replicas, status.spares, status.scheduling = None, 0, None, SchedulingState()
    message = "The job is suspended" + (f", saved at step {status.saved_step}." if status.saved_step else ".")
    set_phase(status, Phase.SUSPENDED, "Suspended", message, observed.now)
    decision.emit("Suspended", message)


def resume(observed: ObservedState, decision: Decision) -> None:
    """A new job starts in the same way."""
    status = decision.status
    reason = "Resumed" if status.phase else "Created"
    message = f"Waiting for {observed.job.spec.replicas} pod(s)."
    status.start_time = observed.now
    set_phase(status, Phase.PENDING, reason, message, observed.now)
    decision.emit(reason, message)


def must_save_first(observed: ObservedState, status: JobStatus) -> bool:
    """A job that is restarting from a snapshot does so first, and saves it, if it still has all of its pods."""
    if not (status.recovery and status.has_unsaved_snapshot) or status.retries.restarts_without_step > 1:
        return False
    if status.template_hash != observed.job.spec.template_hash:
        return False
    if status.live:
        return True
    usable = pods.usable_pods(observed, status)[: observed.job.spec.replicas]
    return all(pod and observed.is_connected(pod) for pod in usable)  # a replacement may never find a node
