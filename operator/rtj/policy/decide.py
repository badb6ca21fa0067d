"""The policy's one entry point."""

import math
from typing import Any

from rtj.api import names
from rtj.api.status import JobStatus, Phase
from rtj.policy import (
    attempt,
    checkpoints,
    commands,
    elastic,
    evictions,
    failure_policy,
    hangs,
    incidents,
    kueue,
    lifecycle,
    observed_state,
    pods,
    preemption,
    profiling,
    quarantine,
    stopping,
    suspension,
    time_accounting,
)
from rtj.policy.decision import Decision, set_phase
from rtj.policy.desired_state import desired_states, desired_states_of_orphans
from rtj.policy.observed_state import ObservedState
from rtj.policy.scheduling import waiting
from rtj.policy.stragglers import mitigation

_TIME_ONLY_WRITE_SECONDS = 60.0  # between writes of a job in which nothing else changes
_WAITING_SECONDS, _WAITING_SHARE = 15.0, 0.1  # the same for one that does not train
_PROGRESS_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("step", "checkpoint_step", "goodput", "goodput_inputs", "update_time"), True),
    **dict.fromkeys(("seconds", "time_cursor", "snapshot_steps", "total_steps", "saves_on_stop"), True),
    "steps_from_optimizer": True,
    "pauses": {"count", "longest_seconds", "longest_idle_seconds"},
    "saved_folders": {"__all__": {"step"}},
    "stragglers": {"scores", "sections"},
}


def decide(observed: ObservedState) -> Decision:
    decision = Decision(observed.job.status.model_copy(deep=True))
    if observed.job.deleting:  # the garbage collector deletes its pods, whose ranks then save by themselves
        decision.desired_states = desired_states_of_orphans(observed.pods, observed.links)
        return decision
    if not decision.status.is_over:
        observed = elastic.apply_fixed_size(observed, decision)
        _advance(pods.plan_relabeling(observed, decision), decision)
        if decision.status.is_over or decision.status.phase is Phase.SUSPENDED:
            waiting.clear_condition(decision.status, observed.now)
        time_accounting.update_time_breakdown(observed, observed.job.status, decision.status)
        _throttle_status_write(observed, decision)
    observed = pods.plan_relabeling(observed, decision)
    if decision.status.is_over:
        mitigation.cancel_pending_move(decision.status)
        checkpoints.record_stored_snapshot(observed, decision)
        lifecycle.clean_up(observed, decision)
    decision.desired_states = desired_states(observed, decision.status)
    return decision


def _advance(observed: ObservedState, decision: Decision) -> None:
    status, spec = decision.status, observed.job.spec
    status.selector = f"{names.JOB_NAME_LABEL}={observed.job.name}"
    attempt.track_template(observed, status)
    if not spec.suspend and status.phase in (None, Phase.SUSPENDED):
        suspension.resume(observed, decision)

    if failure := checkpoints.find_lost_checkpoint(observed, status):
        status.checkpoint_step = status.stored_snapshot_step = None
    if failure := failure or checkpoints.find_other_owner(observed, status):
        lifecycle.fail(observed, decision, failure.reason, failure.message)
        return
    checkpoints.record_saved_folders(observed, status)
    time_accounting.update_progress(observed, status)
    checkpoints.record_stored_snapshot(observed, decision)
    stopping.record_saves_on_stop(observed, status)
    hangs.record_pauses(observed, status)
    profiling.update_status(observed, decision)
    quarantine.drop_expired_strikes(observed, decision)
    preemption.record_cloud_notices(observed, status)
    failure_policy.refund_for_late_signals(observed, decision)
    incidents.end_recovery_if_training(observed, decision)
    if lifecycle.enforce_limits(observed, decision):
        return

    commands.follow(observed, decision)
    mitigation.request_suspension(observed, decision)
    if status.live:
        attempt.watch(observed, decision)
    if not status.live and not status.is_over:
        attempt.track_template(observed, status)
        attempt.handle_failed_commands(observed, decision)
    if not status.is_over:
        evictions.count_self_inflicted_evictions(observed, decision)
    if status.is_over:
        return
    if spec.suspend and not status.live and not suspension.must_save_first(observed, status):
        if not checkpoints.wait_for_snapshot_writes(observed, decision):
            suspension.suspend(observed, decision)
            mitigation.reset(status)
        return
    if not status.live and mitigation.prepare_next_attempt(observed, decision):
        return

    kueue.update_group(observed, status)
    waiting.end_release_if_due(observed, decision)
    usable, vacant = pods.plan_deletions(observed, decision)
    if not status.live and (attempt.start_if_ready(observed, decision, usable) or status.is_over):
        return  # new pods wait for the next pass: node ranks may have changed, and the start comes first
    pods.plan_creations(observed, decision, vacant)
    waiting.update_condition(observed, decision, usable)
    elastic.record_warm_spares(observed, status, usable)
    if status.live and status.recovery is None and attempt.is_training(observed, status):
        set_phase(status, Phase.RUNNING, "Training", f"Attempt {status.attempt} is training.", observed.now)
        failure_policy.reset_backoff(observed, decision)


def _throttle_status_write(observed: ObservedState, decision: Decision) -> None:
    """Progress alone is written at a fixed pace, however many pods and steps there are."""
    before, status, now = observed.job.status, decision.status, observed.now
    interval = observed_state.status_seconds(observed)
    if _without_progress(status) == _without_progress(before):
        clock_started = status.goodput_inputs.since is not None and before.goodput_inputs.since is None
        use_changed = (
            before.time_cursor and status.time_cursor and before.time_cursor.bucket is not status.time_cursor.bucket
        )
        is_only_time = (
            status.model_copy(update={"seconds": before.seconds, "time_cursor": before.time_cursor}) == before
        )
        due = (before.update_time or 0) + (max(interval, _TIME_ONLY_WRITE_SECONDS) if is_only_time else interval)
        if is_only_time and not status.live:  # ever more seldom, so that a long queue costs few writes
            waited = before.time_cursor.open_seconds if before.time_cursor else math.inf
            due = (before.update_time or 0) + max(interval, _WAITING_SECONDS, _WAITING_SHARE * waited)
        if not (clock_started or use_changed or decision.due_or_requeue(due, now)):
            if status.goodput_inputs.since is not None:
                decision.requeue_at(now + interval)
            decision.status = before
            return
    if status.to_json() != before.to_json():
        status.update_time = now
    if status.goodput_inputs.since is not None:
        decision.due_or_requeue(now + interval, now)
    saved = {progress.saved_step for progress in observed.progresses(before.attempt)}
    if status.checkpoint_step != before.checkpoint_step and status.checkpoint_step in saved - {None}:
        decision.emit("CheckpointSaved", f"Saved step {status.checkpoint_step}.")


def _without_progress(status: JobStatus) -> object:
    return status.model_dump(mode="json", exclude=_PROGRESS_FIELDS)
