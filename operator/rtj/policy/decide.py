"""The policy's entry point: `decide` turns a job's observed state into the decision of one reconcile.

The policies that it calls all edit one copy of the status, `decision.status`, so their order matters. That order is
set here and in `attempt.advance`, and nowhere else.
"""

import math
from typing import Any

from rtj.api import names
from rtj.api.status import JobStatus, Phase
from rtj.policy import (
    attempt,
    checkpoints,
    elastic,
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
    time_accounting,
)
from rtj.policy.decision import Decision, set_phase
from rtj.policy.desired_state import desired_states, desired_states_of_orphans
from rtj.policy.observed_state import ObservedState
from rtj.policy.scheduling import waiting
from rtj.policy.stragglers import mitigation

# The time between writes of a status in which only time has passed. A job that is not training is written ever less
# often, after a share of the time that it has waited, so that a long queue costs few writes.
_TRAINING_WRITE_SECONDS = 60.0
_WAITING_WRITE_SECONDS, _WAITING_WRITE_SHARE = 15.0, 0.1
# Changes in these fields alone are routine, and are written at a fixed rate.
_PROGRESS_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("step", "checkpoint_step", "goodput", "goodput_inputs", "update_time"), True),
    **dict.fromkeys(("seconds", "time_cursor", "snapshot_steps", "total_steps", "saves_on_stop"), True),
    "steps_from_optimizer": True,
    "pauses": {"count", "longest_seconds", "longest_idle_seconds"},
    "saved_folders": {"__all__": {"step"}},
    "stragglers": {"scores", "sections"},
}


def decide(observed: ObservedState) -> Decision:
    """Return the job's new status, and what the operator is to do once it has written that status."""
    decision = Decision(observed.job.status.model_copy(deep=True))

    # A deleted job needs little: the garbage collector deletes its pods, and their ranks then save by themselves.
    if observed.job.deleting:
        decision.desired_states = desired_states_of_orphans(observed.pods, observed.links)
        return decision

    if not decision.status.is_over:
        # Hold a job whose checkpoints load at one size only to that size.
        observed = elastic.apply_fixed_size(observed, decision)
        # Advance the job, seeing each pod with the node rank that an earlier reconcile gave it.
        _advance_job(pods.plan_relabeling(observed, decision), decision)
        # A job that wants no pods is not waiting for any.
        if decision.status.is_over or decision.status.phase is Phase.SUSPENDED:
            waiting.clear_condition(decision.status, observed.now)
        # Account for the time since the last write.
        time_accounting.update_time_breakdown(observed, observed.job.status, decision.status)
        # Drop the new status if it holds only routine progress, and the last write was recent.
        _throttle_status_write(observed, decision)

    # Relabel the pods whose node rank has changed.
    observed = pods.plan_relabeling(observed, decision)

    # Once the job is over, let it save what it can, and then delete what `spec.runPolicy` says.
    if decision.status.is_over:
        mitigation.cancel_pending_move(decision.status)
        checkpoints.record_stored_snapshot(observed, decision)
        attempt.end_last_save_if_due(observed, decision)
        lifecycle.clean_up(observed, decision)

    # Derive each pod's desired state from the status that is to be written.
    decision.desired_states = desired_states(observed, decision.status)
    return decision


def _advance_job(observed: ObservedState, decision: Decision) -> None:
    status, spec = decision.status, observed.job.spec

    # Take in the spec: a new job, a resumed one, or an edited template.
    status.selector = f"{names.JOB_NAME_LABEL}={observed.job.name}"
    attempt.track_template(observed, status)
    if not spec.suspend and status.phase in (None, Phase.SUSPENDED):
        lifecycle.resume(observed, decision)

    # Fail rather than start over after losing the checkpoints, or overwrite those of another job.
    if failure := checkpoints.find_lost_checkpoint(observed, status):
        status.checkpoint_step = status.stored_snapshot_step = None
    if failure := failure or checkpoints.find_other_owner(observed, status):
        attempt.fail_job(observed, decision, failure)
        return

    # Record what the pods report.
    checkpoints.record_saved_folders(observed, status)
    time_accounting.update_progress(observed, status)
    checkpoints.record_stored_snapshot(observed, decision)
    stopping.record_saves_on_stop(observed, status)
    hangs.record_pauses(observed, status)
    profiling.update_status(observed, decision)

    # Record what is known of the nodes.
    quarantine.drop_expired_strikes(observed, decision)
    preemption.record_cloud_notices(observed, status)

    # Complete the last incident: refund its retry if a node explains it after all, and record what it cost.
    failure_policy.refund_for_late_signals(observed, decision)
    incidents.end_recovery_if_training(observed, decision)

    # Fail a job whose template is invalid, or whose time has run out.
    if failure := lifecycle.check_limits(observed, decision):
        attempt.fail_job(observed, decision, failure)
        return

    # Set `spec.suspend` if the job is being stopped for a straggler.
    mitigation.request_suspension(observed, decision)

    # Run the attempt's state machine, which acts on faults, hangs, preemption notices and stragglers.
    attempt.advance(observed, decision)
    if status.is_over:
        return

    # Suspend the job once its ranks have stopped, and its pods have written their snapshots out.
    if spec.suspend and not status.live and not lifecycle.must_save_first(observed, status):
        if not checkpoints.wait_for_snapshot_writes(observed, decision):
            lifecycle.suspend(observed, decision)
            mitigation.reset(status)
        return

    # A straggler's move may have to swap node ranks, or to suspend the job, before the next attempt.
    if not status.live and mitigation.prepare_next_attempt(observed, decision):
        return

    # Decide which pods the job should have, and delete the others.
    kueue.update_group(observed, status)
    waiting.end_release_if_due(observed, decision)
    usable, vacant = pods.plan_deletions(observed, decision)

    # Start the next attempt. New pods then wait for the next reconcile, since node ranks may have changed.
    if not status.live and (attempt.start_if_ready(observed, decision, usable) or status.is_over):
        return

    # Create the missing pods, say why any can't start, and count the warm spares.
    pods.plan_creations(observed, decision, vacant)
    waiting.update_condition(observed, decision, usable)
    elastic.record_warm_spares(observed, status, usable)

    # A job that trains is Running, and gets its retries back once it has made progress.
    if attempt.is_training(observed, status):
        set_phase(status, Phase.RUNNING, "Training", f"Attempt {status.attempt} is training.", observed.now)
        failure_policy.reset_backoff(observed, decision)


def _throttle_status_write(observed: ObservedState, decision: Decision) -> None:
    """Put the stored status back unless a write is due. Requeue for the next write of progress in either case."""
    before, status, now = observed.job.status, decision.status, observed.now
    if status.goodput_inputs.since is not None and (interval := observed_state.status_seconds(observed)):
        decision.requeue_at(now + interval)
    if _is_routine(before, status) and not decision.due_or_requeue(_next_routine_write(observed, status), now):
        decision.status = before
        return
    if status.to_json() != before.to_json():
        status.update_time = now
    saved = {progress.saved_step for progress in observed.progresses(before.attempt)}
    if status.checkpoint_step != before.checkpoint_step and status.checkpoint_step in saved - {None}:
        decision.emit("CheckpointSaved", f"Saved step {status.checkpoint_step}.")  # here, so once for each write


def _is_routine(before: JobStatus, status: JobStatus) -> bool:
    if status.goodput_inputs.since is not None and before.goodput_inputs.since is None:
        return False
    if before.time_cursor and status.time_cursor and before.time_cursor.bucket is not status.time_cursor.bucket:
        return False
    old, new = (each.model_dump(mode="json", exclude=_PROGRESS_FIELDS) for each in (before, status))
    return old == new


def _next_routine_write(observed: ObservedState, status: JobStatus) -> float:
    before, interval = observed.job.status, observed_state.status_seconds(observed)
    is_only_time = status.model_copy(update={"seconds": before.seconds, "time_cursor": before.time_cursor}) == before
    if is_only_time and status.live:
        interval = max(interval, _TRAINING_WRITE_SECONDS)
    elif is_only_time:
        waited = before.time_cursor.open_seconds if before.time_cursor else math.inf
        interval = max(interval, _WAITING_WRITE_SECONDS, _WAITING_WRITE_SHARE * waited)
    return (before.update_time or 0) + interval
