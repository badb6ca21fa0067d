"""The life of an attempt: when it starts, and what ends it."""

from collections.abc import Sequence
from dataclasses import replace

from rtj.api.policy_state import CommandState
from rtj.api.status import Action, CurrentAttempt, IncidentKind, JobStatus, Phase, StoredAttemptState
from rtj.policy import (
    checkpoints,
    commands,
    elastic,
    failure_policy,
    hangs,
    incidents,
    lifecycle,
    pods,
    stopping,
    time_accounting,
)
from rtj.policy.decision import Decision, Fault, set_phase
from rtj.policy.faults import fault_of_pod, find_fault, image_problem
from rtj.policy.observed_state import Members, ObservedState, members_of
from rtj.policy.pods import failed_before_or_after_attempt
from rtj.policy.preemption import Notice, fault_of_notice, notices_of, request_save_on_warning, warning_signals
from rtj.policy.stragglers import mitigation
from trainer_sidecar.protocol.pod import AttemptReport, HealthVerdict, PodReport

_CULPRIT_WAIT_SECONDS = 5.0
_LAST_CULPRIT_WAIT_SECONDS = 30.0  # a charge can be refunded, but a failed job stays failed


def track_template(observed: ObservedState, status: JobStatus) -> None:
    """What is known of the command holds for one template. An edited one starts from its first stage."""
    template_hash = observed.job.spec.template_hash
    if status.template_hash != template_hash and not status.live:
        status.template_hash, status.reaches_torchrun, status.stages_done = template_hash, False, 0
        status.snapshots_off = None
        status.commands = CommandState()
        mitigation.reset(status)
        if status.current:
            status.current.state = StoredAttemptState.ENDED
    reports = (observed.report(pod) for pod in observed.pods if pod.template_hash == status.template_hash)
    status.reaches_torchrun |= any(report and report.reaches_torchrun for report in reports)


def start_if_ready(observed: ObservedState, decision: Decision, usable: Members) -> bool:
    """Say whether an attempt has started, or is about to."""
    status, previous = decision.status, decision.status.current
    reports = [observed.report(pod) for pod in usable]
    if usable and all(report and report.done for report in reports):
        lifecycle.succeed(observed, decision)
        return False
    if any(report and report.done for report in reports) and any(observed.is_ready(pod, status) for pod in usable):
        _fail_on_differing_commands(observed, decision)
        return False
    members = elastic.members_to_start(observed, decision, usable)
    if (
        not members
        or failure_policy.wait_for_backoff(observed, decision)
        or checkpoints.wait_for_predecessor(observed, decision)
    ):
        return False
    if decision.delete:  # pods on their way out must be seen to be so first: membership depends on it
        return True
    leader, report = members[0], observed.report(members[0])
    assert leader.ip and report
    if previous and (previous.master_addr, previous.master_port) == (leader.ip, report.store_port):
        return True  # the leader has yet to hear of the last attempt, and to offer a fresh port
    size, replicas = len(members), observed.job.spec.replicas
    elastic.report_size_and_spares(observed, decision, members)
    elastic.record_warm_up_time(observed, status, members)
    pods.assign_node_ranks(observed, status, members)
    if previous and previous.size != size:
        time_accounting.reset_step_time(status)
    mitigation.adjust_to_size(status, size)
    status.attempt += 1
    status.replicas = size
    status.current = CurrentAttempt(
        state=StoredAttemptState.LIVE,
        size=size,
        wanted=replicas if size < replicas else None,
        master_addr=leader.ip,
        master_port=report.store_port,
        warning_signs=len(warning_signals(observed, [*members])),
    )
    status.retries.retry_time = status.retries.pod_to_replace = None
    status.scheduling.enough_since, status.scheduling.releases = None, 0
    doubts = _describe_unknown_health([observed.report(pod) for pod in members])
    decision.emit("AttemptStarted", f"Attempt {status.attempt} starts on {size} pod(s).{doubts}")
    return True


def is_training(observed: ObservedState, status: JobStatus) -> bool:
    assert status.live
    started = [run for run in observed.runs(status.attempt) if run.started_at is not None]
    return status.live.stop is None and len(started) == status.live.size


def watch(observed: ObservedState, decision: Decision) -> None:
    status, live = decision.status, decision.status.live
    assert live
    members = members_of(observed, status)
    notices = notices_of(observed, status, members)
    runs = [observed.run(pod, status.attempt) for pod in members]

    if fatal := next((run.fatal for run in runs if run and run.fatal), None):
        lifecycle.fail(observed, decision, fatal.reason, fatal.message)
        return
    has_finished = all(run and _has_finished(run) for run in runs)
    if failure := commands.find_pods_training_alone(observed, status, has_finished):
        lifecycle.fail(observed, decision, failure.reason, failure.message)
        return
    if fault := failure_policy.check_non_finite_weights(observed, status):
        _end_by_fault(observed, decision, live, fault)
        return
    if has_finished:
        _finish(observed, decision, live)
        return
    if any(report.done for pod in members if (report := observed.report(pod))):
        _fail_on_differing_commands(observed, decision)
        return

    if live.stop is None:
        stopping.join_the_ranks(observed, decision, members, notices)
    if live.stop is None and (fault := _find_fault_or_hang(observed, decision, members, notices)):
        if fault.certain or _wait_for_culprit(observed, decision, live, fault):
            _end_by_fault(observed, decision, live, fault)
        return
    if live.stop is None:
        live.awaiting_culprit_since = None
        request_save_on_warning(observed, decision, members, notices)
        stopping.begin_if_due(observed, decision, members, notices)
    stopping.begin_if_asked(observed, decision, notices)
    if live.stop is None:
        mitigation.watch(observed, decision, members, notices)
        move = status.stragglers.move
        if live.stop is None and move and move.before and move.attempt == status.attempt:
            stopping.begin(observed, decision, live, None)
            assert status.live and status.live.stop
            status.live.stop.incident = True
    else:
        stopping.hurry_if_needed(observed, decision, members, notices)
    if live.stop and stopping.have_ranks_stopped(observed, decision, members, notices):
        if crash := stopping.crash_behind_stop(observed, decision, members, notices):
            status.incidents.pop()
            _end_by_fault(observed, decision, live, crash)
            return
        live.state = StoredAttemptState.ENDED
        outcome = stopping.report_save_outcome(observed, decision)
        if live.stop.incident:
            incident = status.incidents[-1]
            incident.message = f"{incident.message} {outcome}".rstrip()
            # A signal to one rank may be the script's own.
            external = incident.action is Action.REPLACE and incident.kind is not IncidentKind.CRASH
            _restart_or_fail(
                observed, decision, Fault(incident.kind, incident.message, incident.action, external=external)
            )
        else:
            stopping.follow_stop(observed, status, outcome)


def handle_failed_commands(observed: ObservedState, decision: Decision) -> None:
    """Charge for commands that fail outside an attempt: on their way to torchrun, or after it."""
    status = decision.status
    failed = failed_before_or_after_attempt(observed, status)
    if not failed:
        return
    if lack := image_problem(failed[0]):
        lifecycle.fail(observed, decision, "UnsuitableImage", lack)
        return
    fault = fault_of_pod(observed, status, failed[0])
    # Their attempt's number is used up, so that they are charged only once.
    status.attempt = max(status.attempt, *(pod.first_attempt for pod in failed))
    _end_by_fault(observed, decision, status.current, fault)


def _describe_unknown_health(reports: Sequence[PodReport | None]) -> str:
    healths = [report.health for report in reports if report]
    doubts = [health.message for health in healths if health.verdict is HealthVerdict.UNKNOWN and health.message]
    return f" The health of the GPUs is unknown on {len(doubts)}: {doubts[0][:200].rstrip('.')}." if doubts else ""


def _find_fault_or_hang(
    observed: ObservedState, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    if fault := find_fault(observed, decision, members, notices):
        return fault
    hang = hangs.find_hang(observed, decision, members)
    # Where no rank can be named, a sick node is the likeliest cause.
    behind_it = [notice for notice in notices if hang and hang.node in (None, notice.pod.node)]
    return fault_of_notice(observed, decision.status, behind_it[0]) if behind_it else hang


def _wait_for_culprit(observed: ObservedState, decision: Decision, live: CurrentAttempt, fault: Fault) -> bool:
    live.awaiting_culprit_since = live.awaiting_culprit_since or observed.now
    is_last = not fault.external and decision.status.restarts_counted >= observed.job.spec.run_policy.backoff_limit
    seconds = _LAST_CULPRIT_WAIT_SECONDS if is_last else _CULPRIT_WAIT_SECONDS
    return decision.due_or_requeue(live.awaiting_culprit_since + seconds, observed.now)


def _has_finished(run: AttemptReport) -> bool:
    return run.started_at is not None and not (run.alive or run.failures or run.stopping)


def _finish(observed: ObservedState, decision: Decision, live: CurrentAttempt) -> None:
    status = decision.status
    live.state = StoredAttemptState.FINISHED
    status.stages_done += 1
    status.goodput_inputs.training = 0
    mitigation.reset(status)
    incidents.abandon_recovery(status, observed.now)
    if status.reaches_torchrun:
        decision.emit("TrainingFinished", "Every rank has finished. The rest of the command runs now.")
        set_phase(status, Phase.RUNNING, "Finishing", "The rest of the command is running.", observed.now)
    else:
        lifecycle.succeed(observed, decision)


def _end_by_fault(observed: ObservedState, decision: Decision, attempt: CurrentAttempt | None, fault: Fault) -> None:
    if fault.lacked_memory:  # if snapshots may have taken it, the restart is not the job's to pay for
        fault = replace(fault, excused=checkpoints.turn_off_snapshots(decision))
    if attempt:
        decision.status.goodput_inputs.faults += attempt.state is StoredAttemptState.LIVE
        attempt.state = StoredAttemptState.ENDED
    incidents.record(observed, decision, fault)
    if fault.kind is IncidentKind.PREEMPTION and (outcome := stopping.report_save_outcome(observed, decision)):
        decision.status.incidents[-1].message += f" {outcome}"
    _restart_or_fail(observed, decision, fault)


def _restart_or_fail(observed: ObservedState, decision: Decision, fault: Fault) -> None:
    status, incident = decision.status, decision.status.incidents[-1]
    if failure := failure_policy.apply(observed, decision, fault):
        incident.action = Action.FAIL
        lifecycle.fail(observed, decision, failure.reason, failure.message)
        return
    incidents.begin_recovery(observed, status)
    status.scheduling.enough_since = None  # that was for growing
    set_phase(status, Phase.RESTARTING, incident.kind.value, incident.message.partition("\n")[0], observed.now)


def _fail_on_differing_commands(observed: ObservedState, decision: Decision) -> None:
    message = "The command has ended on some pods, while others wait in torchrun. Every pod must make the same calls."
    lifecycle.fail(observed, decision, "CommandsDiffer", message)
