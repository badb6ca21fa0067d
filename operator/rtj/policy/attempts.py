"""The life of an attempt: when it starts, and what ends it."""

from rtj.api.status import Action, AttemptState, CurrentAttempt, IncidentKind, JobStatus, Phase
from rtj.policy import endings, goodput, incidents, stopping
from rtj.policy.decision import Decision
from rtj.policy.failures import Fault, fault_of_pod, find_fault
from rtj.policy.members import Members, members_of
from rtj.policy.notices import notices_of
from rtj.policy.phases import enter
from rtj.policy.situation import Situation
from rtj.policy.staffing import chargeable
from trainer_sidecar.protocol.pod import Run

_CULPRIT_WAIT_SECONDS = 5.0


def learn_command(situation: Situation, status: JobStatus) -> None:
    """What is known of the command holds for one template. An edited one starts from its first stage."""
    template_hash = situation.job.spec.template_hash
    if status.template_hash != template_hash and not status.live:
        status.template_hash, status.hands_off, status.stages_done = template_hash, False, 0
        if status.current:
            status.current.state = AttemptState.ENDED
    reports = (situation.report(pod) for pod in situation.pods if pod.template_hash == status.template_hash)
    status.hands_off |= any(report and report.hands_off for report in reports)


def start_if_ready(situation: Situation, decision: Decision, roster: Members) -> None:
    status, previous = decision.status, decision.status.current
    reports = [situation.report(pod) for pod in roster]
    if all(report and report.done for report in reports):
        endings.succeed(situation, decision)
        return
    ready = [situation.is_ready(pod, status) for pod in roster]
    if any(ready) and any(report and report.done for report in reports):
        _fail_on_differing_commands(situation, decision)
        return
    # Pods on their way out must be seen to be so first: membership depends on it.
    if decision.delete or not all(ready):
        return
    leader, report = roster[0], reports[0]
    assert leader and leader.ip and report
    if previous and (previous.master_addr, previous.master_port) == (leader.ip, report.store_port):
        return  # the leader has yet to hear of the last attempt, and to offer a fresh port
    if previous and previous.size != len(roster):
        goodput.forget_step_time(status)
    status.attempt += 1
    status.replicas = len(roster)
    status.current = CurrentAttempt(
        state=AttemptState.LIVE, size=len(roster), master_addr=leader.ip, master_port=report.store_port
    )
    decision.tell("AttemptStarted", f"Attempt {status.attempt} starts on {len(roster)} pod(s).")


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
    if all(run and _has_finished(run) for run in runs):
        _finish(situation, decision, live)
        return
    if any(report.done for pod in members if (report := situation.report(pod))):
        _fail_on_differing_commands(situation, decision)
        return

    if live.stop is None:
        stopping.join_the_ranks(situation, decision, members, notices)
    if live.stop is None and (fault := find_fault(situation, status, members, notices)):
        if not fault.certain:
            live.trouble_time = live.trouble_time or situation.now
        if fault.certain or decision.has_passed((live.trouble_time or 0) + _CULPRIT_WAIT_SECONDS, situation.now):
            _end_by_fault(situation, decision, live, fault)
        return
    if live.stop is None:
        live.trouble_time = None
        stopping.begin_if_due(situation, decision, notices)
    if live.stop and stopping.is_over(situation, decision, members, notices):
        if crash := stopping.crash_behind_stop(situation, status, members, notices):
            status.incidents.pop()
            _end_by_fault(situation, decision, live, crash)
            return
        live.state = AttemptState.ENDED
        outcome = stopping.tell_outcome(situation, decision)
        if live.stop.incident:
            status.incidents[-1].message = f"{status.incidents[-1].message} {outcome}".rstrip()
            _restart(situation, decision)


def watch_commands(situation: Situation, decision: Decision) -> None:
    """Charge for commands that fail outside an attempt: on their way to torchrun, or after it."""
    status = decision.status
    failed = chargeable(situation, status)
    if not failed:
        return
    fault = fault_of_pod(situation, status, failed[0])
    # Their attempt's number is used up, so that they are charged only once.
    status.attempt = max(status.attempt, *(pod.first_attempt for pod in failed))
    _end_by_fault(situation, decision, status.current, fault)


def _has_finished(run: Run) -> bool:
    return run.started_at is not None and not (run.alive or run.failures or run.stopping)


def _finish(situation: Situation, decision: Decision, live: CurrentAttempt) -> None:
    status = decision.status
    live.state = AttemptState.FINISHED
    status.stages_done += 1
    incidents.abandon_recovery(status, situation.now)
    if status.hands_off:
        decision.tell("TrainingFinished", "Every rank has finished. The rest of the command runs now.")
        enter(status, Phase.RUNNING, "Finishing", "The rest of the command is running.", situation.now)
    else:
        endings.succeed(situation, decision)


def _end_by_fault(situation: Situation, decision: Decision, attempt: CurrentAttempt | None, fault: Fault) -> None:
    status, limit = decision.status, situation.job.spec.run_policy.backoff_limit
    if attempt:
        attempt.state = AttemptState.ENDED
    incidents.record(situation, decision, fault)
    if fault.kind is not IncidentKind.CRASH:
        if outcome := stopping.tell_outcome(situation, decision):
            status.incidents[-1].message += f" {outcome}"
    elif status.restarts_counted < limit:
        status.restarts_counted += 1
    else:
        status.incidents[-1].action = Action.FAIL
        message = f"The job crashed with its {limit} restart(s) used up. {fault.message}"
        endings.fail(situation, decision, "BackoffLimitExceeded", message)
        return
    _restart(situation, decision)


def _restart(situation: Situation, decision: Decision) -> None:
    status = decision.status
    incidents.begin_recovery(situation, status)
    incident = status.incidents[-1]
    enter(status, Phase.RESTARTING, incident.kind.value, incident.message.partition("\n")[0], situation.now)


def _fail_on_differing_commands(situation: Situation, decision: Decision) -> None:
    message = "The command has ended on some pods, while others wait in torchrun. Every pod must make the same calls."
    endings.fail(situation, decision, "CommandsDiffer", message)
