"""A job's checkpoints: that they are its own, that they are still there, and whether a move would keep them."""

from rtj.api.status import JobStatus, SavedFolder
from rtj.cluster.volumes import locate
from rtj.policy.decision import Decision
from rtj.policy.fault import Defeat
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import Progress

_MAX_FOLDERS = 32
_MAX_PATH_CHARACTERS = 1024
_LOOK_SECONDS = 1.0
_KILL_SECONDS = 5.0  # for a kubelet to act on the end of a grace period


def find_other_owner(situation: Situation, status: JobStatus) -> Defeat | None:
    """A folder belongs to the job that is training in it, else to one that has, else to the oldest."""
    job = situation.job
    if job.spec.suspend or status.replicas:
        return None
    first = min(
        (job, *situation.cluster.path_sharers),
        key=lambda each: (not each.status.replicas, not each.status.attempt, each.created_at, each.name),
    )
    if first is job:
        return None
    return Defeat(
        "PathInUse",
        f"The checkpoint.path {job.spec.checkpoint.path} belongs to the job {first.name}, which has not ended. "
        "Give this job a path of its own, or delete that one first.",
    )


def waits_for_predecessor(situation: Situation, decision: Decision) -> bool:
    """The pods of a deleted job of this name save on their way out."""
    unmarked = (decision.status.start_time or situation.now) + situation.job.spec.grace_seconds
    saving = [
        pod
        for pod in situation.cluster.predecessors
        if pod.started_at is not None and situation.now < (pod.kill_time or unmarked) + _KILL_SECONDS
    ]
    if saving:
        decision.wake(situation.now + _LOOK_SECONDS)
    return bool(saving)


def find_loss(situation: Situation, status: JobStatus) -> Defeat | None:
    """Say so if the ranks found nothing where an earlier attempt had saved."""
    fresh = {path[:_MAX_PATH_CHARACTERS] for path in _fresh_folders(situation, status)}
    lost = next((each for each in status.saved_folders or () if each.path in fresh), None)
    if lost is None or lost.attempt == status.attempt:
        return None
    return Defeat(
        "RestoreFailed",
        f"The job had saved step {lost.step} in {lost.path or 'its checkpoint folder'}, and its pods now find no "
        "checkpoint there. Either it was deleted, or the folder is not on a volume that every node shares. "
        "To start over from step 0, give the job a new path.",
    )


def remember(situation: Situation, status: JobStatus) -> None:
    folders = {each.path: each for each in status.saved_folders or ()}
    for progress in _progresses(situation, status):
        for path, step in _saved_steps(situation, status, progress).items():
            path = path[:_MAX_PATH_CHARACTERS]
            if step:
                folders.setdefault(path, SavedFolder(path=path, step=step, attempt=status.attempt)).step = step
    status.saved_folders = list(folders.values())[-_MAX_FOLDERS:] or None


def can_move(situation: Situation, status: JobStatus) -> bool:
    """Say whether the job would lose nothing by leaving a node. Pods that save together share their folder."""
    locations = (locate(situation.job.spec, each.path) for each in status.saved_folders or () if each.path)
    return bool(status.saves_on_stop) and (status.replicas > 1 or all(each and each.is_shared for each in locations))


def _progresses(situation: Situation, status: JobStatus) -> list[Progress]:
    return [run.progress for run in situation.runs(status.attempt) if run.progress]


def _names_its_folders(status: JobStatus, progress: Progress) -> bool:
    """Ranks that name no folder use the spec's, at least in the first stage."""
    return bool(progress.saved_steps or progress.fresh_folders or status.stages_done)


def _saved_steps(situation: Situation, status: JobStatus, progress: Progress) -> dict[str, int]:
    if _names_its_folders(status, progress):
        return progress.saved_steps
    return {situation.job.spec.checkpoint.path or "": progress.saved_step or 0}


def _fresh_folders(situation: Situation, status: JobStatus) -> list[str]:
    folders: list[str] = []
    for progress in _progresses(situation, status):
        if _names_its_folders(status, progress):
            folders += progress.fresh_folders
        elif progress.resumed_step == 0:
            folders.append(situation.job.spec.checkpoint.path or "")
    return folders
