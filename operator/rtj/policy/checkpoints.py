"""`spec.checkpoint`: guarding a job's saved state. The ranks do the saving; this decides from their reports.

For checkpoints, it checks that the folder belongs to this job and has not been emptied, since either would silently
lose work. For snapshots, which are lost with their pods, it keeps pods until they have written theirs to the checkpoint
volume, and it turns snapshots off when memory is short.
"""

from rtj.api.status import JobStatus, SavedFolder
from rtj.cluster.pods import Pod
from rtj.cluster.volumes import locate
from rtj.policy.decision import Decision, JobFailure
from rtj.policy.observed_state import ObservedState
from trainer_sidecar.protocol.pod import HeldSnapshot, TrainingProgress

_MAX_FOLDERS = 32
_MAX_PATH_CHARACTERS = 1024
_REQUEUE_SECONDS = 1.0
_KILL_SECONDS = 5.0  # for a kubelet to act on the end of a grace period

_LONGEST_WRITE_SECONDS = 3600.0  # a supervisor gives up on a dead volume by itself, unless it is stuck too


def find_other_owner(observed: ObservedState, status: JobStatus) -> JobFailure | None:
    """Return why the job must fail, if its checkpoint folder belongs to another unfinished job.

    A folder belongs to the job that is training in it, else to one that has trained in it, else to the oldest.
    """
    job = observed.job
    if job.spec.suspend or status.replicas:
        return None
    first = min(
        (job, *observed.cluster.path_sharers),
        key=lambda each: (not each.status.replicas, not each.status.attempt, each.created_at, each.name),
    )
    if first is job:
        return None
    return JobFailure(
        "PathInUse",
        f"The checkpoint.path {job.spec.checkpoint.path} belongs to the job {first.name}, which has not ended. "
        "Give this job a path of its own, or delete that one first.",
    )


def wait_for_predecessor(observed: ObservedState, decision: Decision) -> bool:
    """Return whether pods of a deleted job of the same name may still be saving, and if so requeue."""
    unmarked = (decision.status.start_time or observed.now) + observed.job.spec.grace_seconds
    saving = [
        pod
        for pod in observed.cluster.predecessors
        if pod.started_at is not None and observed.now < (pod.kill_time or unmarked) + _KILL_SECONDS
    ]
    if saving:
        decision.requeue_at(observed.now + _REQUEUE_SECONDS)
    return bool(saving)


def find_lost_checkpoint(observed: ObservedState, status: JobStatus) -> JobFailure | None:
    """Return why the job must fail, if its ranks found nothing in a folder where an earlier attempt had saved."""
    fresh = {path[:_MAX_PATH_CHARACTERS] for path in _fresh_folders(observed, status)}
    lost = next((each for each in status.saved_folders or () if each.path in fresh), None)
    if lost is None or lost.attempt == status.attempt:
        return None
    return JobFailure(
        "RestoreFailed",
        f"The job had saved step {lost.step} in {lost.path or 'its checkpoint folder'}, and its pods now find no "
        "checkpoint there. Either it was deleted, or the folder is not on a volume that every node shares. "
        "To start over from step 0, give the job a new path.",
    )


def record_saved_folders(observed: ObservedState, status: JobStatus) -> None:
    """Record the newest saved step of each checkpoint folder, for `find_lost_checkpoint`."""
    folders = {each.path: each for each in status.saved_folders or ()}
    for progress in _progresses(observed, status):
        for path, step in _saved_steps(observed, status, progress).items():
            path = path[:_MAX_PATH_CHARACTERS]
            if step:
                folders.setdefault(path, SavedFolder(path=path, step=step, attempt=status.attempt)).step = step
    status.saved_folders = list(folders.values())[-_MAX_FOLDERS:] or None


def can_move(observed: ObservedState, status: JobStatus) -> bool:
    """Return whether the job would lose nothing by leaving a node. Pods that save together share their folder."""
    locations = (locate(observed.job.spec, each.path) for each in status.saved_folders or () if each.path)
    return bool(status.saves_on_stop) and (status.replicas > 1 or all(each and each.is_shared for each in locations))


def _progresses(observed: ObservedState, status: JobStatus) -> list[TrainingProgress]:
    return [run.progress for run in observed.runs(status.attempt) if run.progress]


def _names_its_folders(status: JobStatus, progress: TrainingProgress) -> bool:
    """Return whether the report lists its folders. Ranks that list none use the spec's, at least in the first stage."""
    return bool(progress.saved_steps or progress.fresh_folders or status.stages_done)


def _saved_steps(observed: ObservedState, status: JobStatus, progress: TrainingProgress) -> dict[str, int]:
    if _names_its_folders(status, progress):
        return progress.saved_steps
    return {observed.job.spec.checkpoint.path or "": progress.saved_step or 0}


def _fresh_folders(observed: ObservedState, status: JobStatus) -> list[str]:
    folders: list[str] = []
    for progress in _progresses(observed, status):
        if _names_its_folders(status, progress):
            folders += progress.fresh_folders
        elif progress.resumed_step == 0:
            folders.append(observed.job.spec.checkpoint.path or "")
    return folders


def must_write_snapshots(observed: ObservedState, status: JobStatus) -> bool:
    """Return whether pods are to write their snapshots out now. A pod that exits writes them in any case."""
    return not status.live and (observed.job.spec.suspend or status.waiting is not None)


def record_stored_snapshot(observed: ObservedState, decision: Decision) -> None:
    """Set `status.stored_snapshot_step` for as long as the next attempt would resume from that written snapshot."""
    status = decision.status
    stored = status.stored_snapshot_step or 0
    progresses = observed.progresses(status.attempt)
    if status.live and not status.is_over:
        if any(each.saved_step or each.resumed_step < stored for each in progresses):
            status.stored_snapshot_step = None
        return
    reports = (observed.report(pod) for pod in observed.pods if observed.run(pod, status.attempt))
    step = max((report.written_step or 0 for report in reports if report), default=0)
    if step > max(stored, status.checkpoint_step or 0):
        status.stored_snapshot_step = step
        decision.emit("SnapshotWritten", f"Wrote the snapshot of step {step} to the checkpoint volume.")


def wait_for_snapshot_writes(observed: ObservedState, decision: Decision) -> bool:
    """Return whether pods are still writing their snapshots out, and so must not be deleted yet. If so, requeue."""
    current = decision.status.current
    if current is None or not any(_is_writing(observed, pod) for pod in observed.pods):
        return False
    current.write_time = current.write_time or observed.now
    return not decision.due_or_requeue(current.write_time + _LONGEST_WRITE_SECONDS, observed.now)


def may_hold_unsaved_steps(observed: ObservedState, status: JobStatus, pod: Pod) -> bool:
    """Return whether the pod may hold a snapshot of steps that are in no checkpoint."""
    report = observed.report(pod)
    is_clear = report is not None and report.snapshot is HeldSnapshot.NONE
    return status.has_unsaved_snapshot and pod.first_attempt <= status.attempt and not is_clear


def turn_off_snapshots(decision: Decision) -> bool:
    """Turn snapshots off, since a pod has run out of memory. Return whether they were on, and may have caused that."""
    status = decision.status
    were_on = bool(status.snapshot_steps) and not status.snapshots_off
    if were_on:
        decision.warn("SnapshotsOff", "A pod ran out of memory, so the job goes on without snapshots.")
    status.snapshots_off = True
    return were_on


def _is_writing(observed: ObservedState, pod: Pod) -> bool:
    report = observed.report(pod)
    if report is None or report.gone or pod.termination or not observed.is_connected(pod):
        return False
    return report.snapshot is HeldSnapshot.UNWRITTEN
