"""The step, and goodput: the kept steps at the healthy step time, over the wall time since pods first ran."""

import math

from rtj.api.status import JobStatus, Ledger, Phase
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import Mark, Progress

_FULL_SAMPLE_STEPS = 200
_HOUR = 3600.0
_HOURS_WITH_SNAPSHOTS = 8  # a guess: most faults take one rank, and any one node seldom fails


def account(situation: Situation, status: JobStatus) -> None:
    ledger = status.ledger
    running = any(situation.report(pod) and not pod.deleting for pod in situation.pods)
    if ledger.since is None and running and status.phase not in (None, Phase.SUSPENDED):
        ledger.since = situation.now
    _follow_share(situation, status)
    if progresses := situation.progresses(status.attempt):
        furthest = max(progresses, key=_step)
        if furthest.training != ledger.training and not status.finished:
            _begin_training(status, furthest)
        status.step, status.steps_from_optimizer = _step(furthest), None
        status.total_steps = max(each.last_step or 0 for each in progresses) or status.total_steps
        # Rank 0 alone knows of a save in the background and of the pace, and its pod may be gone or yet to be heard.
        are_all_heard, stored_step = len(progresses) == status.replicas, max(map(_stored_step, progresses))
        status.checkpoint_step = max(stored_step, 0 if are_all_heard else status.checkpoint_step or 0) or None
        if furthest.step_seconds is not None and are_all_heard:
            status.snapshot_steps = max(each.snapshot_steps or 0 for each in progresses) or None
        if ledger.base_step is None:
            ledger.base_step = furthest.resumed_step
        _learn_step_time(ledger, furthest)
    elif not status.has_training and (marks := marks_of(situation, status)):
        status.step, status.steps_from_optimizer = max(mark.step for mark in marks), True
    if ledger.since is not None and ledger.step_seconds is not None:
        wall_seconds = ledger.earlier_seconds + situation.now - ledger.since
        status.goodput = round(min(1.0, _kept_seconds(status) / wall_seconds), 3) if wall_seconds > 0 else None


def marks_of(situation: Situation, status: JobStatus) -> list[Mark]:
    """Return each pod's last step in the newest attempt."""
    if status.has_training:
        return [each.latest for each in situation.progresses(status.attempt) if each.latest]
    return [mark for run in situation.runs(status.attempt) if (mark := run.last_mark)]


def stop_clock(status: JobStatus, now: float) -> None:
    ledger = status.ledger
    if ledger.since is not None:
        ledger.earlier_seconds, ledger.since = round(ledger.earlier_seconds + now - ledger.since, 3), None


def seconds_between_faults(status: JobStatus, now: float) -> float:
    """Of those that no snapshot covers. A job starts with one behind it. Each new value goes to every pod, so they
    are coarse.
    """
    ledger = status.ledger
    hours_before = _HOURS_WITH_SNAPSHOTS if status.snapshot_steps else 1
    seconds = ledger.earlier_seconds + (max(now - ledger.since, 0.0) if ledger.since else 0.0)
    doublings = math.log2((hours_before + seconds / _HOUR) / (1 + ledger.faults))
    return float(round(_HOUR * 2 ** (round(2 * doublings) / 2)))


def forget_step_time(status: JobStatus) -> None:
    """Steps at another size take another time. Those already done keep their value."""
    _bank_steps(status)
    status.ledger.step_seconds, status.ledger.step_samples = None, 0


def _begin_training(status: JobStatus, progress: Progress) -> None:
    """The script's next `Training` counts steps of its own, and those of the last stay done."""
    forget_step_time(status)
    status.ledger.training, status.ledger.base_step = progress.training, progress.resumed_step
    status.checkpoint_step = None
    status.total_steps, status.budget.charge_reach, status.budget.checkpoint_step = None, 0, None
    if status.books:
        status.books.step = progress.resumed_step
    if status.recovery:
        status.recovery.step = None


def _follow_share(situation: Situation, status: JobStatus) -> None:
    """A job at half its size does half the work in a second, whether its steps are longer or its batch smaller."""
    spec = situation.job.spec
    if status.live:
        share = round(min(1.0, status.live.size / spec.replicas), 4) if spec.elastic_policy else 1.0
        if share != status.ledger.share:
            _bank_steps(status)
            status.ledger.share = share


def _bank_steps(status: JobStatus) -> None:
    ledger = status.ledger
    ledger.base_seconds = round(_kept_seconds(status), 3)
    ledger.base_step = status.step if status.has_training else None


def _step(progress: Progress) -> int:
    return progress.latest.step if progress.latest else progress.resumed_step


def _stored_step(progress: Progress) -> int:
    return progress.saved_step or (progress.resumed_step if progress.stored_step is None else progress.stored_step)


def _learn_step_time(ledger: Ledger, progress: Progress) -> None:
    if progress.step_seconds is None or progress.first is None:
        return
    samples = min(_step(progress) - progress.first.step, _FULL_SAMPLE_STEPS)
    seconds = round(progress.step_seconds, 6)
    if ledger.step_seconds is None or (samples, -seconds) > (ledger.step_samples, -ledger.step_seconds):
        ledger.step_seconds, ledger.step_samples = seconds, samples


def _kept_seconds(status: JobStatus) -> float:
    ledger = status.ledger
    steps = (status.step or 0) - (ledger.base_step or 0)
    return max(0.0, ledger.base_seconds + steps * (ledger.step_seconds or 0.0) * ledger.share)
