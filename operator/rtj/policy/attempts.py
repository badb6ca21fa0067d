"""The life of an attempt: when it starts, and what ends it."""

from collections.abc import Sequence
from dataclasses import replace

from rtj.api.commands import Commands
from rtj.api.status import Action, AttemptState, CurrentAttempt, IncidentKind, JobStatus, Phase
from rtj.policy import (
    budget,
    checkpoints,
    endings,
    goodput,
    hangs,
    incidents,
    lone_pods,
    non_finite,
    restarts,
    seats,
    sizing,
    snapshots,
    stopping,
)
from rtj.policy.decision import Decision
from rtj.policy.failures import fault_of_pod, find_fault, lack_of_image
from rtj.policy.fault import Fault
from rtj.policy.members import Members, members_of
from rtj.policy.notices import Notice, fault_of_notice, notices_of, save_on_advice, warning_signs
from rtj.policy.phases import enter
from rtj.policy.situation import Situation
from rtj.policy.staffing import chargeable
from rtj.policy.stragglers import mitigation
from trainer_sidecar.protocol.health import Verdict
from trainer_sidecar.protocol.pod import Report, Run

_CULPRIT_WAIT_SECONDS = 5.0
_LAST_CULPRIT_WAIT_SECONDS = 30.0  # a charge can be refunded, but a failed job stays failed


def learn_command(situation: Situation, status: JobStatus) -> None:
    """What is known of the command holds for one template. An edited one starts from its first stage."""
    template_hash = situation.job.spec.template_hash
    if status.template_hash != template_hash and not status.live:
        status.template_hash, status.hands_off, status.stages_done = template_hash, False, 0
        status.snapshots_off = None
        status.commands = Commands()
        mitigation.reset(status)
        if status.current:
            status.current.state = AttemptState.ENDED
    reports = (situation.report(pod) for pod in situation.pods if pod.template_hash == status.template_hash)
    status.hands_off |= any(report and report.hands_off for report in reports)


def start_if_ready(situation: Situation, decision: Decision, roster: Members) -> bool:
    """Say whether an attempt has started, or is about to."""
    status, previous = decision.status, decision.status.current
    reports = [situation.report(pod) for pod in roster]
    if roster and all(report and report.done for report in reports):
        endings.succeed(situation, decision)
        return False
    if any(report and report.done for report in reports) and any(situation.is_ready(pod, status) for pod in roster):
        _fail_on_differing_commands(situation, decision)
        return False
    lineup = sizing.lineup_to_start(situation, decision, roster)
    if not lineup or budget.is_waiting(situation, decision) or checkpoints.waits_for_predecessor(situation, decision):
        return False
    if decision.delete:  # pods on their way out must be seen to be so first: membership depends on it
        return True
    leader, report = lineup[0], situation.report(lineup[0])
    assert leader.ip and report
    if previous and (previous.master_addr, previous.master_port) == (leader.ip, report.store_port):
        return True  # the leader has yet to hear of the last attempt, and to offer a fresh port
    size, replicas = len(lineup), situation.job.spec.replicas
    sizing.tell_changes(situation, decision, lineup)
    sizing.time_warm_up(situation, status, lineup)
    seats.assign(situation, status, lineup)
    if previous and previous.size != size:
        goodput.forget_step_time(status)
    mitigation.adjust_to_size(status, size)
    status.attempt += 1
    status.replicas = size
    status.current = CurrentAttempt(
        state=AttemptState.LIVE,
        size=size,
        wanted=replicas if size < replicas else None,
        master_addr=leader.ip,
        master_port=report.store_port,
        warning_signs=len(warning_signs(situation, [*lineup])),
    )
    status.budget.retry_time = status.budget.pod_to_replace = None
    status.staffing.enough_since, status.staffing.releases = None, 0
    doubts = _doubts([situation.report(pod) for pod in lineup])
    decision.tell("AttemptStarted", f"Attempt {status.attempt} starts on {size} pod(s).{doubts}")
    return True


def is_training(situation: Situation, status: JobStatus) -> bool:
    assert status.live
    started = [run for run in situation.runs(status.attempt) if run.started_at is not None]
    return status.live.stop is None and len(started) == status.live.size


def watch(situation: Situation, decision: Decision) -> None:
    status, live = decision.status, decision.status.live
    assert live
    members = members_of(situation, status)
    notices = notices_of(situation, status, members)
    runs = [situation.run(pod, status.attempt) for pod in members]

    if fatal := next((run.fatal for run in runs if run and run.fatal), None):
        endings.fail(situation, decision, fatal.reason, fatal.message)
        return
    has_finished = all(run and _has_finished(run) for run in runs)
    if defeat := lone_pods.find(situation, status, has_finished):
        endings.fail(situation, decision, defeat.reason, defeat.message)
        return
    if fault := non_finite.judge(situation, status):
        _end_by_fault(situation, decision, live, fault)
        return
    if has_finished:
        _finish(situation, decision, live)
        return
    if any(report.done for pod in members if (report := situation.report(pod))):
        _fail_on_differing_commands(situation, decision)
        return

    if live.stop is None:
        stopping.join_the_ranks(situation, decision, members, notices)
    if live.stop is None and (fault := _find_fault_or_hang(situation, decision, members, notices)):
        if fault.certain or _has_waited_for_a_culprit(situation, decision, live, fault):
            _end_by_fault(situation, decision, live, fault)
        return
    if live.stop is None:
        live.trouble_time = None
        save_on_advice(situation, decision, members, notices)
        stopping.begin_if_due(situation, decision, members, notices)
    restarts.begin_if_asked(situation, decision, notices)
    if live.stop is None:
        mitigation.watch(situation, decision, members, notices)
        move = status.stragglers.move
        if live.stop is None and move and move.before and move.attempt == status.attempt:
            stopping.begin(situation, decision, live, None)
            assert status.live and status.live.stop
            status.live.stop.incident = True
    else:
        stopping.hurry_if_needed(situation, decision, members, notices)
    if live.stop and stopping.is_over(situation, decision, members, notices):
        if crash := stopping.crash_behind_stop(situation, decision, members, notices):
            status.incidents.pop()
            _end_by_fault(situation, decision, live, crash)
            return
        live.state = AttemptState.ENDED
        outcome = stopping.tell_outcome(situation, decision)
        if live.stop.incident:
            incident = status.incidents[-1]
            incident.message = f"{incident.message} {outcome}".rstrip()
            # A signal to one rank may be the script's own.
            external = incident.action is Action.REPLACE and incident.kind is not IncidentKind.CRASH
            _restart_or_fail(
                situation, decision, Fault(incident.kind, incident.message, incident.action, external=external)
            )
        else:
            restarts.follow_stop(situation, status, outcome)


def watch_commands(situation: Situation, decision: Decision) -> None:
    """Charge for commands that fail outside an attempt: on their way to torchrun, or after it."""
    status = decision.status
    failed = chargeable(situation, status)
    if not failed:
        return
    if lack := lack_of_image(failed[0]):
        endings.fail(situation, decision, "UnsuitableImage", lack)
        return
    fault = fault_of_pod(situation, status, failed[0])
    # Their attempt's number is used up, so that they are charged only once.
    status.attempt = max(status.attempt, *(pod.first_attempt for pod in failed))
    _end_by_fault(situation, decision, status.current, fault)


def _doubts(reports: Sequence[Report | None]) -> str:
    healths = [report.health for report in reports if report]
    doubts = [health.message for health in healths if health.verdict is Verdict.UNKNOWN and health.message]
    return f" The health of the GPUs is unknown on {len(doubts)}: {doubts[0][:200].rstrip('.')}." if doubts else ""


def _find_fault_or_hang(
    situation: Situation, decision: Decision, members: Members, notices: Sequence[Notice]
) -> Fault | None:
    if fault := find_fault(situation, decision, members, notices):
        return fault
    hang = hangs.find_hang(situation, decision, members)
    # Where no rank can be named, a sick node is the likeliest cause.
    behind_it = [notice for notice in notices if hang and hang.node in (None, notice.pod.node)]
    return fault_of_notice(situation, decision.status, behind_it[0]) if behind_it else hang


def _has_waited_for_a_culprit(situation: Situation, decision: Decision, live: CurrentAttempt, fault: Fault) -> bool:
    live.trouble_time = live.trouble_time or situation.now
    is_last = not fault.external and decision.status.restarts_counted >= situation.job.spec.run_policy.backoff_limit
    seconds = _LAST_CULPRIT_WAIT_SECONDS if is_last else _CULPRIT_WAIT_SECONDS
    return decision.has_passed(live.trouble_time + seconds, situation.now)


def _has_finished(run: Run) -> bool:
    return run.started_at is not None and not (run.alive or run.failures or run.stopping)


def _finish(situation: Situation, decision: Decision, live: CurrentAttempt) -> None:
    status = decision.status
    live.state = AttemptState.FINISHED
    status.stages_done += 1
    status.ledger.training = 0
    mitigation.reset(status)
    incidents.abandon_recovery(status, situation.now)
    if status.hands_off:
        decision.tell("TrainingFinished", "Every rank has finished. The rest of the command runs now.")
        enter(status, Phase.RUNNING, "Finishing", "The rest of the command is running.", situation.now)
    else:
        endings.succeed(situation, decision)


def _end_by_fault(situation: Situation, decision: Decision, attempt: CurrentAttempt | None, fault: Fault) -> None:
    if fault.lacked_memory:  # if snapshots may have taken it, the restart is not the job's to pay for
        fault = replace(fault, excused=snapshots.turn_off(decision))
    if attempt:
        decision.status.ledger.faults += attempt.state is AttemptState.LIVE
        attempt.state = AttemptState.ENDED
    incidents.record(situation, decision, fault)
    if fault.kind is IncidentKind.PREEMPTION and (outcome := stopping.tell_outcome(situation, decision)):
        decision.status.incidents[-1].message += f" {outcome}"
    _restart_or_fail(situation, decision, fault)


def _restart_or_fail(situation: Situation, decision: Decision, fault: Fault) -> None:
    status, incident = decision.status, decision.status.incidents[-1]
    if defeat := budget.settle(situation, decision, fault):
        incident.action = Action.FAIL
        endings.fail(situation, decision, defeat.reason, defeat.message)
        return
    incidents.begin_recovery(situation, status)
    status.staffing.enough_since = None  # that was for growing
    enter(status, Phase.RESTARTING, incident.kind.value, incident.message.partition("\n")[0], situation.now)


def _fail_on_differing_commands(situation: Situation, decision: Decision) -> None:
    message = "The command has ended on some pods, while others wait in torchrun. Every pod must make the same calls."
    endings.fail(situation, decision, "CommandsDiffer", message)
