"""When the pods run their commands, and when the ranks below those commands may start.

A command, such as a shell script, may choose the checkpoint to resume from before it calls torchrun. Ranks that resume
through rtj don't depend on that, and start as soon as they can. For any others, each attempt has a round:

1. The old ranks of all pods exit, so that no checkpoint is still being written.
2. Each pod runs its command, up to the call of torchrun.
3. The calls are compared. If they name different checkpoints, another round follows.
4. `status.commands.started` lets the ranks start.

This module also handles commands that have to be started in another way, and pods that turn out to train alone.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy.decision import Decision, JobFailure
from rtj.policy.observed_state import Members, ObservedState, members_of
from rtj.text import plural
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.pod import DesiredPodState, RelaunchMode, RelaunchRequest

_RETRY_SECONDS = (1.0, 10.0, 50.0)  # NFS may show a folder as it was a minute ago
_MAX_RELAUNCHES = 5  # in a row, and one more for each spare, since each may have run its command too early
_NUMBER = re.compile(r"([0-9]{1,18})")

_SECONDS_TO_JOIN = 30.0  # a script may try out its model before it forms its group


def record_resuming_stage(observed: ObservedState, status: JobStatus) -> None:
    """Record that the ranks of this call of torchrun resume through rtj, once they are seen to use its checkpoints."""
    if any(each.saves_on_stop or each.saved_step for each in observed.progresses(status.attempt)):
        status.commands.resuming_stage = status.stages_done + 1


def find_relaunch(observed: ObservedState, status: JobStatus) -> RelaunchRequest | None:
    """Return a pod's request to start the command in another way, if there is one."""
    return next((run.relaunch for run in observed.runs(status.attempt) if run.relaunch), None)


def record_relaunch(observed: ObservedState, decision: Decision, relaunch: RelaunchRequest) -> JobFailure | None:
    """Record how the next attempt is to start the command. Return why the job must fail, after too many tries."""
    status, state = decision.status, decision.status.commands
    if state.false_starts >= _MAX_RELAUNCHES + observed.job.spec.spares:
        return JobFailure("CommandCannotStart", relaunch.reason)
    state.false_starts += 1
    state.per_pod |= relaunch.mode is RelaunchMode.PER_POD
    state.cold |= relaunch.mode is RelaunchMode.COLD
    state.own_store |= relaunch.mode is RelaunchMode.OWN_STORE
    decision.emit("StartingAgain", f"Attempt {status.attempt} ends, and costs no retry. {relaunch.reason}")
    return None


def advance_round(observed: ObservedState, decision: Decision, members: Members) -> JobFailure | None:
    """Let the ranks start once the pods' calls of torchrun agree, or have the commands run again if they differ.

    Return why the job must fail, if they have differed too often.
    """
    status = decision.status
    assert status.live
    if any(run.last_mark for run in observed.runs(status.attempt)):
        status.commands.false_starts = 0
    if _needs_rounds(status) and status.commands.started != status.attempt and status.live.stop is None:
        return _compare_calls(observed, decision, members)
    return None


def with_command_state(
    observed: ObservedState, status: JobStatus, pod: Pod, desired: DesiredPodState, waits: bool
) -> DesiredPodState:
    """Add to a pod's desired state how and when to run its command. `waits` is the result of `may_old_ranks_write`."""
    if pod.template_hash != status.template_hash:
        return desired
    state = status.commands
    desired = replace(
        desired, prestart=status.reaches_torchrun, per_pod=state.per_pod, cold=state.cold, own_store=state.own_store
    )
    if _resumes_through_rtj(status):
        return desired
    has_started = status.live is not None and state.started == status.attempt
    attempt = desired.attempt and replace(desired.attempt, waits_for_old_ranks=waits and not has_started)
    return replace(desired, attempt=attempt, round=0 if waits or has_started else state.round)


def may_start(observed: ObservedState, status: JobStatus, members: Members) -> bool:
    """Return whether the members may start their ranks."""
    if _needs_rounds(status):
        return status.commands.started == status.attempt
    return _have_reached_torchrun(observed, status, members)


def may_old_ranks_write(observed: ObservedState, status: JobStatus) -> bool:
    """Return whether ranks of an earlier attempt may still be writing a checkpoint.

    A lost or frozen pod that is no longer a member is not waited for. If it does still save, the calls will differ.
    """
    live = status.attempt if status.live else None
    members = {pod.uid for pod in members_of(observed, status) if pod}
    return any(
        report.may_write
        and report.run
        and report.run.attempt != live
        and (observed.is_connected(pod) or pod.uid in members)
        and not (pod.deleting and report.run.heartbeat and report.run.heartbeat.stale_seconds)
        for pod in observed.pods
        if (report := observed.report(pod)) and not (report.gone or pod.termination)
    )


def find_disagreement(points: Mapping[int, Sequence[str]], ranks_per_pod: int) -> tuple[int, int] | None:
    """Return two node ranks that name different checkpoints, if any. A pod's own rank in a name is no difference."""
    parts = {node_rank: _NUMBER.split(" ".join(words)) for node_rank, words in points.items()}
    first = min(parts, default=0)
    for node_rank, own in parts.items():
        if len(own) != len(parts[first]):
            return first, node_rank
    for column in (dict(zip(parts, each, strict=True)) for each in zip(*parts.values(), strict=True)):
        differing = [node_rank for node_rank, part in column.items() if part != column[first]]
        if differing and not any(_is_rank_number(column, step) for step in (1, ranks_per_pod)):
            return first, differing[0]
    return None


def _is_rank_number(column: Mapping[int, str], step: int) -> bool:
    return all(_NUMBER.fullmatch(part) and int(part) == node_rank * step for node_rank, part in column.items())


def _resumes_through_rtj(status: JobStatus) -> bool:
    return status.commands.resuming_stage == status.stages_done + 1


def _needs_rounds(status: JobStatus) -> bool:
    return status.reaches_torchrun and not _resumes_through_rtj(status)


def _have_reached_torchrun(observed: ObservedState, status: JobStatus, members: Members) -> bool:
    """Return whether every member waits in torchrun. Until then, no rank should connect to the store."""
    reports = [observed.report(pod) for pod in members]
    return all(
        report and report.reaches_torchrun and report.ready_stage == status.stages_done + 1 for report in reports
    )


def _compare_calls(observed: ObservedState, decision: Decision, members: Members) -> JobFailure | None:
    status, state = decision.status, decision.status.commands
    have_all_reported = all(observed.run(pod, status.attempt) for pod in members)
    if not (have_all_reported and _have_reached_torchrun(observed, status, members)):
        return None
    reports = [observed.report(pod) for pod in members]
    calls = {node_rank: report.call for node_rank, report in enumerate(reports) if report and report.call}
    if may_old_ranks_write(observed, status) or any(call.round != state.round for call in calls.values()):
        return None
    # Both the names and what exists must differ: an output's name may hold the time, or a file be on one pod's disk.
    points, per_pod = {node_rank: call.named for node_rank, call in calls.items()}, observed.job.spec.ranks_per_pod
    pair = None if observed.job.spec.launcher.independent_pods else find_disagreement(points, per_pod)
    if pair is None or not find_disagreement({node_rank: call.found for node_rank, call in calls.items()}, per_pod):
        state.started, state.round, state.retry_time = status.attempt, state.round + 1, None
        state.disagreements = state.false_starts = 0
        return None
    one, other = (f"node rank {each} from {' '.join(points[each]) or 'the start'}" for each in pair)
    problem = f"The pods' commands disagree about where to resume: {one}, and {other}."
    if state.disagreements >= len(_RETRY_SECONDS):
        remedy = "Keep checkpoints on a volume that all pods share, or have the script itself choose one."
        return JobFailure("CommandsDisagree", f"{problem} {remedy}")
    if state.retry_time is None:
        state.retry_time = observed.now + _RETRY_SECONDS[state.disagreements]
        decision.warn("CommandsDisagree", f"{problem} They will run again.")
    if decision.due_or_requeue(state.retry_time, observed.now):
        state.round, state.disagreements, state.retry_time = state.round + 1, state.disagreements + 1, None
    return None


def find_pods_training_alone(observed: ObservedState, status: JobStatus, has_finished: bool) -> JobFailure | None:
    """Return why the job must fail, if each pod trains alone, as under a launcher that knows only its own machine."""
    launcher, live = observed.job.spec.launcher, status.live
    if (
        live is None
        or live.size == 1
        or launcher.independent_pods
        or launcher.kind in (LauncherKind.MPI, LauncherKind.XLA)
    ):
        return None
    heartbeats = observed.heartbeats(status.attempt)
    spans = [each.last_step_at - each.first_step_at for each in heartbeats if each.first_step_at and each.last_step_at]
    if len(spans) < live.size or any(each.spans_pods for each in heartbeats):
        return None
    if not has_finished and min(spans) < _SECONDS_TO_JOIN:
        return None
    size = max(each.world_size for each in heartbeats)
    groups = f"its process group has only its own {plural(size, 'rank')}" if size else "its ranks form no process group"
    return JobFailure(
        "PodsTrainAlone",
        f"Each of the {live.size} pods trains alone: {groups}. Start the script with python or torchrun, and have it "
        "use WORLD_SIZE, as with Lightning's num_nodes. If the pods are meant to train apart, set "
        "spec.launcher.independentPods: true.",
    )
