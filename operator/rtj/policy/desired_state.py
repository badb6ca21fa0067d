"""The desired state of each pod: all that it should be doing, derived anew from the status in every reconcile.

Nothing here is remembered, and a pod always gets its whole desired state. So a lost message, a new connection or a new
operator needs no special case.
"""

import hmac
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rtj.api.status import JobStatus
from rtj.cluster.pods import Pod
from rtj.policy import checkpoints, commands, faults, observed_state, profiling, stopping, time_accounting
from rtj.policy.observed_state import Members, ObservedState, PodLink, members_of
from rtj.policy.preemption import handover_seconds, notices_of, with_deadline
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.pod import (
    CheckpointConfig,
    DesiredAttempt,
    DesiredPodState,
    PreflightConfig,
    SnapshotConfig,
)
from trainer_sidecar.protocol.timings import Scores

_SNAPSHOT_FOLDER_PREFIX = "/dev/shm/rtj-snapshots-"
_HOLD_SLACK_SECONDS = 1.0  # the operator's own request to stop should come first


def desired_states(observed: ObservedState, status: JobStatus) -> dict[str, DesiredPodState]:
    """Return the desired state of each of the job's pods, by uid."""
    job, live, checkpoint = observed.job, status.live, observed.job.spec.checkpoint
    members = members_of(observed, status)
    member_uids = {pod.uid for pod in members if pod}
    notices = with_deadline(notices_of(observed, status, members))
    hold_seconds = round(handover_seconds(observed, status, notices)) + _HOLD_SLACK_SECONDS if notices else 0.0
    request = f"{job.save_request}+{live.advised_saves}" if live and live.advised_saves else job.save_request
    fault_seconds = time_accounting.seconds_between_faults(status, observed.now)
    deadline = stopping.preemption_deadline(observed, status, notices)
    checkpointing = CheckpointConfig(
        checkpoint.path, checkpoint.interval_seconds, checkpoint.keep, request, fault_seconds, deadline
    )
    memory_request = job.spec.memory_request_bytes
    in_memory, write_snapshot = checkpoint.snapshots, checkpoints.must_write_snapshots(observed, status)
    limit = (
        0 if status.snapshots_off else in_memory.limit_bytes
    )  # with 0, ranks still resume from the snapshots that they have
    checks = job.spec.preflight
    preflight = PreflightConfig(checks.enabled, tuple(checks.command), checks.timeout_seconds)
    probe = faults.addresses_to_probe(observed, members)
    prober_uids = {pod.uid for pod in faults.probing_peers(observed)}
    may_start = commands.may_start(observed, status, members)
    waits = commands.may_old_ranks_write(observed, status)
    profile, peers = profiling.request_for(observed, status), _LauncherPeers(observed, status, members)
    report_seconds, report_every = job.spec.stragglers.report_seconds, observed_state.report_every(observed)
    timeout = job.spec.hangs.timeout_seconds
    hang_seconds = timeout if timeout and math.isfinite(timeout) else 0.0

    shared = live and DesiredAttempt(
        status.attempt, live.master_addr, live.master_port, may_start, live.stop is not None
    )
    desired = {}
    for pod in observed.pods:
        attempt = None
        if shared and pod.uid in member_uids:
            attempt = peers.add_to(replace(shared, may_start=False) if pod.deleting else shared, pod.node_rank)
        # The rest of the command, such as an upload, is not for a pod that was only a spare.
        was_spare = status.finished is not None and pod.node_rank >= status.finished.size
        snapshotting = SnapshotConfig(
            _SNAPSHOT_FOLDER_PREFIX + pod.uid, pod.node or "", in_memory.overhead, limit, memory_request
        )
        plain = DesiredPodState(
            run_id=job.uid,
            job=f"{job.namespace}/{job.name}",
            node_rank=pod.node_rank,
            nodes=live.size if live and attempt else job.spec.replicas,
            attempt=attempt,
            last_store_port=status.current.master_port if status.current else 0,
            stages_done=status.stages_done - was_spare if pod.template_hash == status.template_hash else 0,
            hold_seconds=hold_seconds,
            leave=status.is_over or was_spare or (pod.deleting and attempt is None and not status.finished),
            stop_signal=job.spec.preemption.signal,
            checkpointing=checkpointing,
            preflight=preflight,
            probe=probe if pod.uid in prober_uids else (),
            report_seconds=report_seconds,
            report_every=report_every,
            hang_seconds=hang_seconds,
            scores=scores_for(observed, status) if attempt and pod.node_rank == 0 else None,
            profiling=profile,
            snapshots=snapshotting if in_memory.enabled else None,
            write_snapshot=write_snapshot,
        )
        desired[pod.uid] = commands.with_command_state(observed, status, pod, plain, waits)
    return desired


def scores_for(observed: ObservedState, status: JobStatus) -> Scores | None:
    """Return the worst and the best straggler scores, for rank 0 to log."""
    assessment, policy, state = observed.assessment, observed.job.spec.stragglers, status.stragglers
    if assessment is None or assessment.attempt != status.attempt or not policy.is_scoring:
        return None
    worst, rest = assessment.scores[: policy.scores_to_log], assessment.scores[policy.scores_to_log :]
    return Scores(
        attempt=assessment.attempt,
        number=assessment.rounds,
        worst=tuple(worst),
        best=tuple(rest[: -policy.scores_to_log - 1 : -1]),
        suspects=tuple(each.rank for each in state.suspects),
        workload=tuple(each.rank for each in state.workload),
    )


def desired_states_of_orphans(pods: Sequence[Pod], links: Mapping[str, PodLink]) -> dict[str, DesiredPodState]:
    """Return, for the pods of a deleted job, the desired states of those that must be told to exit.

    Most save and exit by themselves. But a pod that was deleted as it started may have missed its SIGTERM, and under
    MPI each pod stays until all have saved.
    """
    reports = {uid: link.report for uid, link in links.items() if link.lost_at is None}
    running = [reports.get(pod.uid) for pod in pods if pod.started_at is not None]
    all_saved = all(report and not (report.run and report.run.alive) for report in running)
    return {
        pod.uid: DesiredPodState(pod.job_uid, pod.node_rank, len(pods), leave=True)
        for pod in pods
        if (report := reports.get(pod.uid))
        and ((pod.deleting and report.run is None) or (all_saved and report.leaving and report.shell_port))
    }


class _LauncherPeers:
    """What MPI and XLA need to know of the attempt's other members: their addresses, and for MPI a shared key."""

    def __init__(self, observed: ObservedState, status: JobStatus, members: Members) -> None:
        job = observed.job
        self._kind = job.spec.launcher.kind
        self._hosts: tuple[str, ...] = ()
        self._ports: tuple[int, ...] = ()
        self._key = ""
        if self._kind in (LauncherKind.MPI, LauncherKind.XLA):
            known = [(pod.ip, report) for pod in members if pod and pod.ip and (report := observed.report(pod))]
            if len(known) == len(members):  # a new operator may not have all reports yet
                self._hosts = tuple(address for address, _ in known)
                self._ports = tuple(report.shell_port for _, report in known)
            self._key = hmac.new(observed.settings.secret, f"{job.uid}/{status.attempt}".encode(), "sha256").hexdigest()

    def add_to(self, attempt: DesiredAttempt, node_rank: int) -> DesiredAttempt:
        if self._kind is LauncherKind.XLA:
            return replace(attempt, hosts=self._hosts)
        if self._kind is not LauncherKind.MPI:
            return attempt
        if node_rank == 0:
            attempt = replace(attempt, hosts=self._hosts, shell_ports=self._ports)
        return replace(attempt, shell_key=self._key)
