"""Where a job's time goes: `status.goodput`, and the breakdown in `status.seconds`.

Both rest on one step time, `goodput_inputs.step_seconds`: the lowest running median seen at the present size, which is
taken as the healthy one. Goodput is the kept steps at that step time, divided by the wall time since pods first ran.

The breakdown puts every second in exactly one bucket. It is final up to `time_cursor.until`. The time since then is
counted by what the job seems to be doing, and is taken back at the next reconcile, which may know better. So the
buckets always add up, and a lost write loses nothing. Times from the pods' clocks are clamped between `until` and now.
"""

import math

from rtj.api.policy_state import GoodputInputs, TimeBucket, TimeCursor
from rtj.api.status import IncidentKind, JobStatus, Phase, TimeBreakdown
from rtj.policy.observed_state import ObservedState
from trainer_sidecar.protocol.pod import StepMark, TrainingProgress

_FULL_SAMPLE_STEPS = 200
_HOUR = 3600.0
_HOURS_WITH_SNAPSHOTS = 8  # a guess: most faults take one rank, and any one node seldom fails

_SILENT_SECONDS = 30.0
_SLOW_SHARE = 0.1  # of the steps' time; less is jitter


def update_progress(observed: ObservedState, status: JobStatus) -> None:
    """Update the step, the checkpoint step, the step time and the goodput from the pods' reports."""
    inputs = status.goodput_inputs
    running = any(observed.report(pod) and not pod.deleting for pod in observed.pods)
    if inputs.since is None and running and status.phase not in (None, Phase.SUSPENDED):
        inputs.since = observed.now
    _record_size_share(observed, status)
    if progresses := observed.progresses(status.attempt):
        furthest = max(progresses, key=_latest_step)
        if furthest.training != inputs.training and not status.finished:
            _begin_training(status, furthest)
        status.step, status.steps_from_optimizer = _latest_step(furthest), None
        status.total_steps = max(each.last_step or 0 for each in progresses) or status.total_steps
        # Only rank 0 knows of background saves and the snapshot interval, and its pod may be gone or not connected.
        have_all_reported, stored_step = len(progresses) == status.replicas, max(map(_stored_step, progresses))
        status.checkpoint_step = max(stored_step, 0 if have_all_reported else status.checkpoint_step or 0) or None
        if furthest.step_seconds is not None and have_all_reported:
            status.snapshot_steps = max(each.snapshot_steps or 0 for each in progresses) or None
        if inputs.base_step is None:
            inputs.base_step = furthest.resumed_step
        _record_step_time(inputs, furthest)
    elif not status.has_training and (marks := marks_of(observed, status)):
        status.step, status.steps_from_optimizer = max(mark.step for mark in marks), True
    if inputs.since is not None and inputs.step_seconds is not None:
        wall_seconds = inputs.earlier_seconds + observed.now - inputs.since
        status.goodput = round(min(1.0, _kept_seconds(status) / wall_seconds), 3) if wall_seconds > 0 else None


def marks_of(observed: ObservedState, status: JobStatus) -> list[StepMark]:
    """Return each pod's last step in the newest attempt."""
    if status.has_training:
        return [each.latest for each in observed.progresses(status.attempt) if each.latest]
    return [mark for run in observed.runs(status.attempt) if (mark := run.last_mark)]


def stop_clock(status: JobStatus, now: float) -> None:
    """Stop counting wall time, for a job that ends or is suspended."""
    inputs = status.goodput_inputs
    if inputs.since is not None:
        inputs.earlier_seconds, inputs.since = round(inputs.earlier_seconds + now - inputs.since, 3), None


def seconds_between_faults(status: JobStatus, now: float) -> float:
    """Estimate the time between faults that no snapshot covers, from which ranks derive their save interval.

    A new job is taken to have had one fault already. The result is rounded coarsely, since each new value is sent to
    every pod.
    """
    inputs = status.goodput_inputs
    hours_before = _HOURS_WITH_SNAPSHOTS if status.snapshot_steps else 1
    seconds = inputs.earlier_seconds + (max(now - inputs.since, 0.0) if inputs.since else 0.0)
    doublings = math.log2((hours_before + seconds / _HOUR) / (1 + inputs.faults))
    return float(round(_HOUR * 2 ** (round(2 * doublings) / 2)))


def reset_step_time(status: JobStatus) -> None:
    """Drop the step time, since steps at another size take another time. Finished steps keep their value."""
    _rebase_kept_seconds(status)
    status.goodput_inputs.step_seconds, status.goodput_inputs.step_samples = None, 0


def _begin_training(status: JobStatus, progress: TrainingProgress) -> None:
    """Move on to the script's next `Training`, which counts its own steps. Earlier steps keep their value."""
    reset_step_time(status)
    status.goodput_inputs.training, status.goodput_inputs.base_step = progress.training, progress.resumed_step
    status.checkpoint_step = None
    status.total_steps, status.retries.counted_progress, status.retries.checkpoint_step = None, 0, None
    if status.time_cursor:
        status.time_cursor.step = progress.resumed_step
    if status.recovery:
        status.recovery.step = None


def _record_size_share(observed: ObservedState, status: JobStatus) -> None:
    """Record an elastic job's share of its full size. At half the size it does half the work, whatever its batch."""
    spec = observed.job.spec
    if status.live:
        share = round(min(1.0, status.live.size / spec.replicas), 4) if spec.elastic_policy else 1.0
        if share != status.goodput_inputs.share:
            _rebase_kept_seconds(status)
            status.goodput_inputs.share = share


def _rebase_kept_seconds(status: JobStatus) -> None:
    """Fix the value of the steps so far, before the step time or the share changes."""
    inputs = status.goodput_inputs
    inputs.base_seconds = round(_kept_seconds(status), 3)
    inputs.base_step = status.step if status.has_training else None


def _latest_step(progress: TrainingProgress) -> int:
    return progress.latest.step if progress.latest else progress.resumed_step


def _stored_step(progress: TrainingProgress) -> int:
    return progress.saved_step or (progress.resumed_step if progress.stored_step is None else progress.stored_step)


def _record_step_time(inputs: GoodputInputs, progress: TrainingProgress) -> None:
    if progress.step_seconds is None or progress.first is None:
        return
    samples = min(_latest_step(progress) - progress.first.step, _FULL_SAMPLE_STEPS)
    seconds = round(progress.step_seconds, 6)
    if inputs.step_seconds is None or (samples, -seconds) > (inputs.step_samples, -inputs.step_seconds):
        inputs.step_seconds, inputs.step_samples = seconds, samples


def _kept_seconds(status: JobStatus) -> float:
    inputs = status.goodput_inputs
    steps = (status.step or 0) - (inputs.base_step or 0)
    return max(0.0, inputs.base_seconds + steps * (inputs.step_seconds or 0.0) * inputs.share)


def update_time_breakdown(observed: ObservedState, before: JobStatus, status: JobStatus) -> None:
    """Count the time since the last write. Call it once the reconcile has turned `before` into `status`."""
    if status.time_cursor is None:
        if status.is_over or status.phase is Phase.SUSPENDED:
            return
        status.time_cursor = TimeCursor(until=observed.now, bucket=_current_bucket(observed, status))
    status.seconds = status.seconds or TimeBreakdown()
    counter = _BucketCounter(status.seconds, status.time_cursor, observed.now)
    has_ended = before.live is not None and (status.live is None or status.attempt != before.attempt)
    if before.live:
        counter.count_progress(observed, before)
    if has_ended:
        counter.end_attempt(observed, before, status)
    is_over = status.is_over or status.phase is Phase.SUSPENDED
    if (bucket := _current_bucket(observed, status)) is not counter.cursor.bucket or has_ended or is_over:
        counter.close(counter.cursor.bucket, observed.now)
        counter.cursor.bucket = bucket
    counter.count_open_time()
    if is_over:
        counter.count_lost_steps(status.checkpoint_step or 0 if status.phase is not Phase.SUCCEEDED else None)
        status.time_cursor = None
    status.seconds = TimeBreakdown(**{name: round(value, 3) for name, value in status.seconds})


def _current_bucket(observed: ObservedState, status: JobStatus) -> TimeBucket:
    """Return what the job seems to be doing now."""
    if status.finished and not any(observed.is_ready(pod, status) for pod in observed.pods):
        return TimeBucket.KEPT  # the rest of the command
    if status.live:
        runs = observed.runs(status.attempt)
        was_training = status.time_cursor is not None and status.time_cursor.attempt == status.attempt
        if was_training or any(run.heartbeat and run.heartbeat.steps for run in runs):
            return TimeBucket.KEPT
        # A script that shows no steps, as one without torch, is taken to be training after a while.
        starts = [run.started_at for run in runs if run.started_at and not run.heartbeat]
        if starts and not status.has_training and observed.now > max(starts) + _SILENT_SECONDS:
            return TimeBucket.KEPT
        if (
            status.time_cursor
            and status.time_cursor.bucket is TimeBucket.KEPT
            and status.phase is Phase.RUNNING
            and not status.stages_done
        ):
            return TimeBucket.KEPT  # also while a new operator has no reports yet
    else:
        staying = [pod for pod in observed.pods if not pod.deleting and not pod.termination]
        if sum(pod.node is not None for pod in staying) < observed.job.spec.sizes[0]:
            return TimeBucket.WAITING
    was_restarting = status.live and status.time_cursor and status.time_cursor.bucket is TimeBucket.RESTARTING
    return (
        TimeBucket.RESTARTING
        if status.phase is Phase.RESTARTING or status.recovery or was_restarting
        else TimeBucket.STARTING
    )


class _BucketCounter:
    """Moves the time cursor forward, and adds the time that it passes to the buckets."""

    def __init__(self, seconds: TimeBreakdown, cursor: TimeCursor, now: float) -> None:
        self.seconds, self.cursor, self._now = seconds, cursor, max(now, cursor.until)
        self._add(cursor.bucket, -cursor.open_seconds)
        cursor.open_seconds = 0.0

    def close(self, bucket: str, time: float) -> float:
        """Count the time up to `time` as `bucket`, for good. Return how many seconds that was."""
        length = round(min(max(time, self.cursor.until), self._now) - self.cursor.until, 3)
        self._add(bucket, length)
        self.cursor.until += length
        return length

    def count_open_time(self) -> None:
        """Count the time since the cursor provisionally."""
        self.cursor.open_seconds = round(self._now - self.cursor.until, 3)
        self._add(self.cursor.bucket, self.cursor.open_seconds)

    def count_progress(self, observed: ObservedState, status: JobStatus) -> None:
        progresses = observed.progresses(status.attempt)
        if not progresses:
            return
        if self.cursor.attempt != status.attempt:
            self._begin_attempt(status, max(progresses, key=lambda each: each.resumed_at or 0))
        marks = [each.latest for each in progresses if each.latest]
        if marks and (mark := max(marks, key=lambda each: each.step)).step > (self.cursor.step or 0):
            self._count_steps(status, mark)

    def end_attempt(self, observed: ObservedState, before: JobStatus, status: JobStatus) -> None:
        """Divide the time since an ended attempt's last step between training, saving and noticing the fault."""
        assert before.live
        if self.cursor.bucket is not TimeBucket.KEPT:
            return
        progresses = observed.progresses(before.attempt)
        saved_at = self.cursor.until + max((each.save_seconds or 0.0 for each in progresses), default=0.0)
        if status.finished:
            self.close("saving", saved_at)
        elif any(each.stopped_step is not None for each in progresses):
            self.close("saving", saved_at)
            self.cursor.bucket = TimeBucket.RESTARTING  # the ranks' exit
        elif progresses:
            self.close("noticing", self._now)
        elif before.live.stop:
            self.close(TimeBucket.KEPT, before.live.stop.since)
            self.close("saving", self._now)
        elif status.incidents and status.open_incident.kind is not IncidentKind.CRASH:
            quiet = max((heartbeat.quiet_seconds for heartbeat in observed.heartbeats(before.attempt)), default=0.0)
            self.close(TimeBucket.KEPT, self._now - quiet)
            self.close("noticing", self._now)

    def count_lost_steps(self, resumed_step: int | None) -> None:
        """Move the steps after `resumed_step` from kept to redone, at the time for which they were counted."""
        cursor = self.cursor
        if resumed_step is not None and cursor.step is not None and cursor.step > resumed_step:
            self._move(TimeBucket.KEPT, "redone", (cursor.step - resumed_step) * (cursor.step_seconds or 0.0))

    def _begin_attempt(self, status: JobStatus, progress: TrainingProgress) -> None:
        cursor = self.cursor
        if cursor.bucket is TimeBucket.KEPT and not status.recovery and not cursor.attempt:
            resumed_at = cursor.until  # its start has already been counted as training
        else:
            resumed_at = progress.resumed_at or self._now
        start = (
            TimeBucket.RESTARTING if status.recovery or cursor.bucket is TimeBucket.RESTARTING else TimeBucket.STARTING
        )
        self.close(start, resumed_at - progress.load_seconds)
        self.close("loading", resumed_at)
        self.count_lost_steps(progress.resumed_step)
        cursor.attempt, cursor.step, cursor.bucket = (status.attempt, progress.resumed_step, TimeBucket.KEPT)
        cursor.saving_seconds = cursor.lag_seconds = 0.0

    def _count_steps(self, status: JobStatus, mark: StepMark) -> None:
        cursor, steps = self.cursor, mark.step - (self.cursor.step or 0)
        length = self.close(TimeBucket.KEPT, mark.time)
        length -= self._move(TimeBucket.KEPT, "saving", min(length, mark.saving_seconds - cursor.saving_seconds))
        healthy = min(length, steps * (status.goodput_inputs.step_seconds or length))
        is_slow = length - healthy > _SLOW_SHARE * length
        cursor.lag_seconds = round(cursor.lag_seconds + length - healthy, 3) if is_slow else 0.0
        if status.stragglers.suspects:
            self._move(TimeBucket.KEPT, "slowed", cursor.lag_seconds)
            cursor.lag_seconds = 0.0
        cursor.step, cursor.saving_seconds = (mark.step, max(cursor.saving_seconds, round(mark.saving_seconds, 3)))
        cursor.step_seconds = round(healthy / steps, 6)

    def _move(self, source: str, target: str, seconds: float) -> float:
        seconds = round(min(max(seconds, 0.0), max(getattr(self.seconds, source), 0.0)), 3)
        self._add(source, -seconds)
        self._add(target, seconds)
        return seconds

    def _add(self, bucket: str, seconds: float) -> None:
        setattr(self.seconds, bucket, getattr(self.seconds, bucket) + seconds)
