"""The step, and goodput: the kept steps at the healthy step time, over the wall time since pods first ran.

Putting every second of a job in one bucket of `status.seconds`.

Time is final up to `books.until`. What has passed since is counted by what the job seems to be doing, and is taken
back at the next pass, which may know better. So the buckets always add up, and a pass that is lost loses nothing.
Times from pods' clocks are kept between `until` and now.
"""

import math

from rtj.api.policy_state import GoodputInputs, TimeBucket, TimeCursor
from rtj.api.status import IncidentKind, JobStatus, Phase, TimeBreakdown
from rtj.policy.observed_state import ObservedState
from trainer_sidecar.protocol.pod import StepMark, TrainingProgress

_FULL_SAMPLE_STEPS = 200
_HOUR = 3600.0
_HOURS_WITH_SNAPSHOTS = 8  # a guess: most faults take one rank, and any one node seldom fails


def update_progress(observed: ObservedState, status: JobStatus) -> None:
    goodput_inputs = status.goodput_inputs
    running = any(observed.report(pod) and not pod.deleting for pod in observed.pods)
    if goodput_inputs.since is None and running and status.phase not in (None, Phase.SUSPENDED):
        goodput_inputs.since = observed.now
    _record_size_share(observed, status)
    if progresses := observed.progresses(status.attempt):
        furthest = max(progresses, key=_latest_step)
        if furthest.training != goodput_inputs.training and not status.finished:
            _begin_training(status, furthest)
        status.step, status.steps_from_optimizer = _latest_step(furthest), None
        status.total_steps = max(each.last_step or 0 for each in progresses) or status.total_steps
        # Rank 0 alone knows of a save in the background and of the pace, and its pod may be gone or yet to be heard.
        have_all_reported, stored_step = len(progresses) == status.replicas, max(map(_stored_step, progresses))
        status.checkpoint_step = max(stored_step, 0 if have_all_reported else status.checkpoint_step or 0) or None
        if furthest.step_seconds is not None and have_all_reported:
            status.snapshot_steps = max(each.snapshot_steps or 0 for each in progresses) or None
        if goodput_inputs.base_step is None:
            goodput_inputs.base_step = furthest.resumed_step
        _record_step_time(goodput_inputs, furthest)
    elif not status.has_training and (marks := marks_of(observed, status)):
        status.step, status.steps_from_optimizer = max(mark.step for mark in marks), True
    if goodput_inputs.since is not None and goodput_inputs.step_seconds is not None:
        wall_seconds = goodput_inputs.earlier_seconds + observed.now - goodput_inputs.since
        status.goodput = round(min(1.0, _kept_seconds(status) / wall_seconds), 3) if wall_seconds > 0 else None


def marks_of(observed: ObservedState, status: JobStatus) -> list[StepMark]:
    """Return each pod's last step in the newest attempt."""
    if status.has_training:
        return [each.latest for each in observed.progresses(status.attempt) if each.latest]
    return [mark for run in observed.runs(status.attempt) if (mark := run.last_mark)]


def stop_clock(status: JobStatus, now: float) -> None:
    goodput_inputs = status.goodput_inputs
    if goodput_inputs.since is not None:
        goodput_inputs.earlier_seconds, goodput_inputs.since = (
            round(goodput_inputs.earlier_seconds + now - goodput_inputs.since, 3),
            None,
        )


def seconds_between_faults(status: JobStatus, now: float) -> float:
    """Of those that no snapshot covers. A job starts with one behind it. Each new value goes to every pod, so they
    are coarse.
    """
    goodput_inputs = status.goodput_inputs
    hours_before = _HOURS_WITH_SNAPSHOTS if status.snapshot_steps else 1
    seconds = goodput_inputs.earlier_seconds + (max(now - goodput_inputs.since, 0.0) if goodput_inputs.since else 0.0)
    doublings = math.log2((hours_before + seconds / _HOUR) / (1 + goodput_inputs.faults))
    return float(round(_HOUR * 2 ** (round(2 * doublings) / 2)))


def reset_step_time(status: JobStatus) -> None:
    """Steps at another size take another time. Those already done keep their value."""
    _rebase_kept_seconds(status)
    status.goodput_inputs.step_seconds, status.goodput_inputs.step_samples = None, 0


def _begin_training(status: JobStatus, progress: TrainingProgress) -> None:
    """The script's next `Training` counts steps of its own, and those of the last stay done."""
    reset_step_time(status)
    status.goodput_inputs.training, status.goodput_inputs.base_step = progress.training, progress.resumed_step
    status.checkpoint_step = None
    status.total_steps, status.retries.counted_progress, status.retries.checkpoint_step = None, 0, None
    if status.time_cursor:
        status.time_cursor.step = progress.resumed_step
    if status.recovery:
        status.recovery.step = None


def _record_size_share(observed: ObservedState, status: JobStatus) -> None:
    """A job at half its size does half the work in a second, whether its steps are longer or its batch smaller."""
    spec = observed.job.spec
    if status.live:
        share = round(min(1.0, status.live.size / spec.replicas), 4) if spec.elastic_policy else 1.0
        if share != status.goodput_inputs.share:
            _rebase_kept_seconds(status)
            status.goodput_inputs.share = share


def _rebase_kept_seconds(status: JobStatus) -> None:
    goodput_inputs = status.goodput_inputs
    goodput_inputs.base_seconds = round(_kept_seconds(status), 3)
    goodput_inputs.base_step = status.step if status.has_training else None


def _latest_step(progress: TrainingProgress) -> int:
    return progress.latest.step if progress.latest else progress.resumed_step


def _stored_step(progress: TrainingProgress) -> int:
    return progress.saved_step or (progress.resumed_step if progress.stored_step is None else progress.stored_step)


def _record_step_time(goodput_inputs: GoodputInputs, progress: TrainingProgress) -> None:
    if progress.step_seconds is None or progress.first is None:
        return
    samples = min(_latest_step(progress) - progress.first.step, _FULL_SAMPLE_STEPS)
    seconds = round(progress.step_seconds, 6)
    if goodput_inputs.step_seconds is None or (samples, -seconds) > (
        goodput_inputs.step_samples,
        -goodput_inputs.step_seconds,
    ):
        goodput_inputs.step_seconds, goodput_inputs.step_samples = seconds, samples


def _kept_seconds(status: JobStatus) -> float:
    goodput_inputs = status.goodput_inputs
    steps = (status.step or 0) - (goodput_inputs.base_step or 0)
    return max(0.0, goodput_inputs.base_seconds + steps * (goodput_inputs.step_seconds or 0.0) * goodput_inputs.share)


_SILENT_SECONDS = 30.0
_SLOW_SHARE = 0.1  # of the steps' time; less is jitter


def update_time_breakdown(observed: ObservedState, before: JobStatus, status: JobStatus) -> None:
    """Call this once a pass has made `status` out of `before`."""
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
    if (bucket := _current_bucket(observed, status)) is not counter.time_cursor.bucket or has_ended or is_over:
        counter.close(counter.time_cursor.bucket, observed.now)
        counter.time_cursor.bucket = bucket
    counter.count_open_time()
    if is_over:
        counter.count_lost_steps(status.checkpoint_step or 0 if status.phase is not Phase.SUCCEEDED else None)
        status.time_cursor = None
    status.seconds = TimeBreakdown(**{name: round(value, 3) for name, value in status.seconds})


def _current_bucket(observed: ObservedState, status: JobStatus) -> TimeBucket:
    if status.finished and not any(observed.is_ready(pod, status) for pod in observed.pods):
        return TimeBucket.KEPT  # the rest of the command
    if status.live:
        runs = observed.runs(status.attempt)
        was_training = status.time_cursor is not None and status.time_cursor.attempt == status.attempt
        if was_training or any(run.heartbeat and run.heartbeat.steps for run in runs):
            return TimeBucket.KEPT
        # A script that shows no steps, as one without torch, is taken at its word after a while.
        starts = [run.started_at for run in runs if run.started_at and not run.heartbeat]
        if starts and not status.has_training and observed.now > max(starts) + _SILENT_SECONDS:
            return TimeBucket.KEPT
        if (
            status.time_cursor
            and status.time_cursor.bucket is TimeBucket.KEPT
            and status.phase is Phase.RUNNING
            and not status.stages_done
        ):
            return TimeBucket.KEPT  # also while a new operator has yet to hear from the pods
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
    def __init__(self, seconds: TimeBreakdown, time_cursor: TimeCursor, now: float) -> None:
        self.seconds, self.time_cursor, self._now = seconds, time_cursor, max(now, time_cursor.until)
        self._add(time_cursor.bucket, -time_cursor.open_seconds)
        time_cursor.open_seconds = 0.0

    def close(self, bucket: str, time: float) -> float:
        """Make the time up to `time` final, and return how much that was."""
        length = round(min(max(time, self.time_cursor.until), self._now) - self.time_cursor.until, 3)
        self._add(bucket, length)
        self.time_cursor.until += length
        return length

    def count_open_time(self) -> None:
        self.time_cursor.open_seconds = round(self._now - self.time_cursor.until, 3)
        self._add(self.time_cursor.bucket, self.time_cursor.open_seconds)

    def count_progress(self, observed: ObservedState, status: JobStatus) -> None:
        progresses = observed.progresses(status.attempt)
        if not progresses:
            return
        if self.time_cursor.attempt != status.attempt:
            self._begin_attempt(status, max(progresses, key=lambda each: each.resumed_at or 0))
        marks = [each.latest for each in progresses if each.latest]
        if marks and (mark := max(marks, key=lambda each: each.step)).step > (self.time_cursor.step or 0):
            self._count_steps(status, mark)

    def end_attempt(self, observed: ObservedState, before: JobStatus, status: JobStatus) -> None:
        assert before.live
        if self.time_cursor.bucket is not TimeBucket.KEPT:
            return
        progresses = observed.progresses(before.attempt)
        saved_at = self.time_cursor.until + max((each.save_seconds or 0.0 for each in progresses), default=0.0)
        if status.finished:
            self.close("saving", saved_at)
        elif any(each.stopped_step is not None for each in progresses):
            self.close("saving", saved_at)
            self.time_cursor.bucket = TimeBucket.RESTARTING  # the ranks' exit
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
        time_cursor = self.time_cursor
        if resumed_step is not None and time_cursor.step is not None and time_cursor.step > resumed_step:
            self._move(TimeBucket.KEPT, "redone", (time_cursor.step - resumed_step) * (time_cursor.step_seconds or 0.0))

    def _begin_attempt(self, status: JobStatus, progress: TrainingProgress) -> None:
        time_cursor = self.time_cursor
        if time_cursor.bucket is TimeBucket.KEPT and not status.recovery and not time_cursor.attempt:
            resumed_at = time_cursor.until  # the job is older than its books, or its start was taken for training
        else:
            resumed_at = progress.resumed_at or self._now
        start = (
            TimeBucket.RESTARTING
            if status.recovery or time_cursor.bucket is TimeBucket.RESTARTING
            else TimeBucket.STARTING
        )
        self.close(start, resumed_at - progress.load_seconds)
        self.close("loading", resumed_at)
        self.count_lost_steps(progress.resumed_step)
        time_cursor.attempt, time_cursor.step, time_cursor.bucket = (
            status.attempt,
            progress.resumed_step,
            TimeBucket.KEPT,
        )
        time_cursor.saving_seconds = time_cursor.lag_seconds = 0.0

    def _count_steps(self, status: JobStatus, mark: StepMark) -> None:
        time_cursor, steps = self.time_cursor, mark.step - (self.time_cursor.step or 0)
        length = self.close(TimeBucket.KEPT, mark.time)
        length -= self._move(TimeBucket.KEPT, "saving", min(length, mark.saving_seconds - time_cursor.saving_seconds))
        healthy = min(length, steps * (status.goodput_inputs.step_seconds or length))
        is_slow = length - healthy > _SLOW_SHARE * length
        time_cursor.lag_seconds = round(time_cursor.lag_seconds + length - healthy, 3) if is_slow else 0.0
        if status.stragglers.suspects:
            self._move(TimeBucket.KEPT, "slowed", time_cursor.lag_seconds)
            time_cursor.lag_seconds = 0.0
        time_cursor.step, time_cursor.saving_seconds = (
            mark.step,
            max(time_cursor.saving_seconds, round(mark.saving_seconds, 3)),
        )
        time_cursor.step_seconds = round(healthy / steps, 6)

    def _move(self, source: str, target: str, seconds: float) -> float:
        seconds = round(min(max(seconds, 0.0), max(getattr(self.seconds, source), 0.0)), 3)
        self._add(source, -seconds)
        self._add(target, seconds)
        return seconds

    def _add(self, bucket: str, seconds: float) -> None:
        setattr(self.seconds, bucket, getattr(self.seconds, bucket) + seconds)
