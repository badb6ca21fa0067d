"""The policy's one entry point."""

import math
from typing import Any

from rtj.api import names
from rtj.api.status import JobStatus, Phase
from rtj.policy import (
    accounts,
    attempts,
    budget,
    checkpoints,
    commands,
    endings,
    evictions,
    findings,
    fixed_size,
    goodput,
    hangs,
    incidents,
    kueue,
    load,
    profiling,
    quarantine,
    refunds,
    restarts,
    seats,
    sizing,
    snapshots,
    staffing,
    suspension,
)
from rtj.policy.decision import Decision
from rtj.policy.orders import orders_for, orders_for_orphans
from rtj.policy.phases import enter
from rtj.policy.scheduling import waiting
from rtj.policy.situation import Situation
from rtj.policy.stragglers import mitigation

_TIME_ALONE_SECONDS = 60.0  # between writes of a job in which nothing else changes
_WAITING_SECONDS, _WAITING_SHARE = 15.0, 0.1  # the same for one that does not train
_PROGRESS_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("step", "checkpoint_step", "goodput", "ledger", "update_time"), True),
    **dict.fromkeys(("seconds", "books", "snapshot_steps", "total_steps", "saves_on_stop"), True),
    "steps_from_optimizer": True,
    "pauses": {"count", "longest_seconds", "longest_idle_seconds"},
    "saved_folders": {"__all__": {"step"}},
    "stragglers": {"scores", "sections"},
}


def decide(situation: Situation) -> Decision:
    decision = Decision(situation.job.status.model_copy(deep=True))
    if situation.job.deleting:  # the garbage collector deletes its pods, whose ranks then save by themselves
        decision.orders = orders_for_orphans(situation.pods, situation.links)
        return decision
    if not decision.status.is_over:
        situation = fixed_size.follow(situation, decision)
        _advance(seats.follow(situation, decision), decision)
        if decision.status.is_over or decision.status.phase is Phase.SUSPENDED:
            waiting.clear_condition(decision.status, situation.now)
        accounts.keep(situation, situation.job.status, decision.status)
        _pace_writes(situation, decision)
    situation = seats.follow(situation, decision)
    if decision.status.is_over:
        mitigation.cancel_pending_move(decision.status)
        snapshots.follow(situation, decision)
        endings.clean_up(situation, decision)
    decision.orders = orders_for(situation, decision.status)
    return decision


def _advance(situation: Situation, decision: Decision) -> None:
    status, spec = decision.status, situation.job.spec
    status.selector = f"{names.JOB_NAME_LABEL}={situation.job.name}"
    attempts.learn_command(situation, status)
    if not spec.suspend and status.phase in (None, Phase.SUSPENDED):
        suspension.resume(situation, decision)

    if defeat := checkpoints.find_loss(situation, status):
        status.checkpoint_step = status.stored_snapshot_step = None
    if defeat := defeat or checkpoints.find_other_owner(situation, status):
        endings.fail(situation, decision, defeat.reason, defeat.message)
        return
    checkpoints.remember(situation, status)
    goodput.account(situation, status)
    snapshots.follow(situation, decision)
    restarts.note_outlook(situation, status)
    hangs.learn_pauses(situation, status)
    profiling.follow(situation, decision)
    quarantine.forget_old_strikes(situation, decision)
    findings.remember_doomed_nodes(situation, status)
    refunds.refund_for_late_signs(situation, decision)
    incidents.notice_recovery(situation, decision)
    if endings.enforce_limits(situation, decision):
        return

    commands.follow(situation, decision)
    mitigation.request_suspension(situation, decision)
    if status.live:
        attempts.watch(situation, decision)
    if not status.live and not status.is_over:
        attempts.learn_command(situation, status)
        attempts.watch_commands(situation, decision)
    if not status.is_over:
        evictions.charge_late(situation, decision)
    if status.is_over:
        return
    if spec.suspend and not status.live and not suspension.must_save_first(situation, status):
        if not snapshots.waits_for_writing(situation, decision):
            suspension.suspend(situation, decision)
            mitigation.reset(status)
        return
    if not status.live and mitigation.prepare_next_attempt(situation, decision):
        return

    kueue.update_group(situation, status)
    waiting.end_release_if_due(situation, decision)
    roster, vacant = staffing.weed(situation, decision)
    if not status.live and (attempts.start_if_ready(situation, decision, roster) or status.is_over):
        return  # new pods wait for the next pass: node ranks may have changed, and the start comes first
    staffing.hire(situation, decision, vacant)
    waiting.update_condition(situation, decision, roster)
    sizing.count_spares(situation, status, roster)
    if status.live and status.recovery is None and attempts.is_training(situation, status):
        enter(status, Phase.RUNNING, "Training", f"Attempt {status.attempt} is training.", situation.now)
        budget.earn_back(situation, decision)


def _pace_writes(situation: Situation, decision: Decision) -> None:
    """Progress alone is written at a fixed pace, however many pods and steps there are."""
    before, status, now = situation.job.status, decision.status, situation.now
    interval = load.status_seconds(situation)
    if _without_progress(status) == _without_progress(before):
        clock_started = status.ledger.since is not None and before.ledger.since is None
        use_changed = before.books and status.books and before.books.use is not status.books.use
        is_only_time = status.model_copy(update={"seconds": before.seconds, "books": before.books}) == before
        due = (before.update_time or 0) + (max(interval, _TIME_ALONE_SECONDS) if is_only_time else interval)
        if is_only_time and not status.live:  # ever more seldom, so that a long queue costs few writes
            waited = before.books.open_seconds if before.books else math.inf
            due = (before.update_time or 0) + max(interval, _WAITING_SECONDS, _WAITING_SHARE * waited)
        if not (clock_started or use_changed or decision.has_passed(due, now)):
            if status.ledger.since is not None:
                decision.wake(now + interval)
            decision.status = before
            return
    if status.to_json() != before.to_json():
        status.update_time = now
    if status.ledger.since is not None:
        decision.has_passed(now + interval, now)
    saved = {progress.saved_step for progress in situation.progresses(before.attempt)}
    if status.checkpoint_step != before.checkpoint_step and status.checkpoint_step in saved - {None}:
        decision.tell("CheckpointSaved", f"Saved step {status.checkpoint_step}.")


def _without_progress(status: JobStatus) -> object:
    return status.model_dump(mode="json", exclude=_PROGRESS_FIELDS)
