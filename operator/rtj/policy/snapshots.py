"""The job's snapshots: no pod is given back before it has written them out, and they go off when memory is short."""

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.decision import Decision
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import HeldSnapshot

_LONGEST_WRITE_SECONDS = 3600.0  # a supervisor gives up on a dead volume by itself, unless it is stuck too


def must_write_out(situation: Situation, status: JobStatus) -> bool:
    """Pods that are told to leave do it unasked."""
    return not status.live and (situation.job.spec.suspend or status.waiting is not None)


def follow(situation: Situation, decision: Decision) -> None:
    """Keep `status.storedSnapshotStep` for as long as the next start would resume from it."""
    status = decision.status
    stored = status.stored_snapshot_step or 0
    progresses = situation.progresses(status.attempt)
    if status.live and not status.is_over:
        if any(each.saved_step or each.resumed_step < stored for each in progresses):
            status.stored_snapshot_step = None
        return
    reports = (situation.report(pod) for pod in situation.pods if situation.run(pod, status.attempt))
    step = max((report.written_step or 0 for report in reports if report), default=0)
    if step > max(stored, status.checkpoint_step or 0):
        status.stored_snapshot_step = step
        decision.tell("SnapshotWritten", f"Wrote the snapshot of step {step} to the checkpoint volume.")


def waits_for_writing(situation: Situation, decision: Decision) -> bool:
    """For a job that is about to give all of its pods back."""
    current = decision.status.current
    if current is None or not any(_is_writing(situation, pod) for pod in situation.pods):
        return False
    current.write_time = current.write_time or situation.now
    return not decision.has_passed(current.write_time + _LONGEST_WRITE_SECONDS, situation.now)


def may_hold_unsaved_steps(situation: Situation, status: JobStatus, pod: Pod) -> bool:
    report = situation.report(pod)
    is_clear = report is not None and report.snapshot is HeldSnapshot.NONE
    return status.has_unsaved_snapshot and pod.first_attempt <= status.attempt and not is_clear


def turn_off(decision: Decision) -> bool:
    """Call this when a pod has run out of memory. Say whether snapshots may have taken what was lacking."""
    status = decision.status
    were_on = bool(status.snapshot_steps) and not status.snapshots_off
    if were_on:
        decision.warn("SnapshotsOff", "A pod ran out of memory, so the job goes on without snapshots.")
    status.snapshots_off = True
    return were_on


def _is_writing(situation: Situation, pod: Pod) -> bool:
    report = situation.report(pod)
    if report is None or report.gone or pod.termination or not situation.is_heard(pod):
        return False
    return report.snapshot is HeldSnapshot.UNWRITTEN
