"""Putting every second of a job in one bucket of `status.seconds`.

Time is final up to `books.until`. What has passed since is counted by what the job seems to be doing, and is taken
back at the next pass, which may know better. So the buckets always add up, and a pass that is lost loses nothing.
Times from pods' clocks are kept between `until` and now.
"""

from rtj.api.seconds import Books, Seconds, Use
from rtj.api.status import IncidentKind, JobStatus, Phase
from rtj.policy.situation import Situation
from trainer_sidecar.protocol.pod import Mark, Progress

_SILENT_SECONDS = 30.0
_SLOW_SHARE = 0.1  # of the steps' time; less is jitter


def keep(situation: Situation, before: JobStatus, status: JobStatus) -> None:
    """Call this once a pass has made `status` out of `before`."""
    if status.books is None:
        if status.is_over or status.phase is Phase.SUSPENDED:
            return
        status.books = Books(until=situation.now, use=_use(situation, status))
    status.seconds = status.seconds or Seconds()
    account = _Account(status.seconds, status.books, situation.now)
    has_ended = before.live is not None and (status.live is None or status.attempt != before.attempt)
    if before.live:
        account.follow_steps(situation, before)
    if has_ended:
        account.end_attempt(situation, before, status)
    is_over = status.is_over or status.phase is Phase.SUSPENDED
    if (use := _use(situation, status)) is not account.books.use or has_ended or is_over:
        account.close(account.books.use, situation.now)
        account.books.use = use
    account.count_the_rest()
    if is_over:
        account.lose_steps(status.checkpoint_step or 0 if status.phase is not Phase.SUCCEEDED else None)
        status.books = None
    status.seconds = Seconds(**{name: round(value, 3) for name, value in status.seconds})


def _use(situation: Situation, status: JobStatus) -> Use:
    if status.finished and not any(situation.is_ready(pod, status) for pod in situation.pods):
        return Use.KEPT  # the rest of the command
    if status.live:
        runs = situation.runs(status.attempt)
        was_training = status.books is not None and status.books.attempt == status.attempt
        if was_training or any(run.pulse and run.pulse.steps for run in runs):
            return Use.KEPT
        # A script that shows no steps, as one without torch, is taken at its word after a while.
        starts = [run.started_at for run in runs if run.started_at and not run.pulse]
        if starts and not status.has_training and situation.now > max(starts) + _SILENT_SECONDS:
            return Use.KEPT
        if status.books and status.books.use is Use.KEPT and status.phase is Phase.RUNNING and not status.stages_done:
            return Use.KEPT  # also while a new operator has yet to hear from the pods
    else:
        staying = [pod for pod in situation.pods if not pod.deleting and not pod.termination]
        if sum(pod.node is not None for pod in staying) < situation.job.spec.sizes[0]:
            return Use.WAITING
    was_restarting = status.live and status.books and status.books.use is Use.RESTARTING
    return Use.RESTARTING if status.phase is Phase.RESTARTING or status.recovery or was_restarting else Use.STARTING


class _Account:
    def __init__(self, seconds: Seconds, books: Books, now: float) -> None:
        self.seconds, self.books, self._now = seconds, books, max(now, books.until)
        self._add(books.use, -books.open_seconds)
        books.open_seconds = 0.0

    def close(self, bucket: str, time: float) -> float:
        """Make the time up to `time` final, and return how much that was."""
        length = round(min(max(time, self.books.until), self._now) - self.books.until, 3)
        self._add(bucket, length)
        self.books.until += length
        return length

    def count_the_rest(self) -> None:
        self.books.open_seconds = round(self._now - self.books.until, 3)
        self._add(self.books.use, self.books.open_seconds)

    def follow_steps(self, situation: Situation, status: JobStatus) -> None:
        progresses = situation.progresses(status.attempt)
        if not progresses:
            return
        if self.books.attempt != status.attempt:
            self._begin_attempt(status, max(progresses, key=lambda each: each.resumed_at or 0))
        marks = [each.latest for each in progresses if each.latest]
        if marks and (mark := max(marks, key=lambda each: each.step)).step > (self.books.step or 0):
            self._count_steps(status, mark)

    def end_attempt(self, situation: Situation, before: JobStatus, status: JobStatus) -> None:
        assert before.live
        if self.books.use is not Use.KEPT:
            return
        progresses = situation.progresses(before.attempt)
        saved_at = self.books.until + max((each.save_seconds or 0.0 for each in progresses), default=0.0)
        if status.finished:
            self.close("saving", saved_at)
        elif any(each.stopped_step is not None for each in progresses):
            self.close("saving", saved_at)
            self.books.use = Use.RESTARTING  # the ranks' exit
        elif progresses:
            self.close("noticing", self._now)
        elif before.live.stop:
            self.close(Use.KEPT, before.live.stop.since)
            self.close("saving", self._now)
        elif status.incidents and status.incidents[-1].kind is not IncidentKind.CRASH:
            quiet = max((pulse.quiet_seconds for pulse in situation.pulses(before.attempt)), default=0.0)
            self.close(Use.KEPT, self._now - quiet)
            self.close("noticing", self._now)

    def lose_steps(self, resumed_step: int | None) -> None:
        books = self.books
        if resumed_step is not None and books.step is not None and books.step > resumed_step:
            self._move(Use.KEPT, "redone", (books.step - resumed_step) * (books.step_seconds or 0.0))

    def _begin_attempt(self, status: JobStatus, progress: Progress) -> None:
        books = self.books
        if books.use is Use.KEPT and not status.recovery and not books.attempt:
            resumed_at = books.until  # the job is older than its books, or its start was taken for training
        else:
            resumed_at = progress.resumed_at or self._now
        start = Use.RESTARTING if status.recovery or books.use is Use.RESTARTING else Use.STARTING
        self.close(start, resumed_at - progress.load_seconds)
        self.close("loading", resumed_at)
        self.lose_steps(progress.resumed_step)
        books.attempt, books.step, books.use = status.attempt, progress.resumed_step, Use.KEPT
        books.saving_seconds = books.lag_seconds = 0.0

    def _count_steps(self, status: JobStatus, mark: Mark) -> None:
        books, steps = self.books, mark.step - (self.books.step or 0)
        length = self.close(Use.KEPT, mark.time)
        length -= self._move(Use.KEPT, "saving", min(length, mark.saving_seconds - books.saving_seconds))
        healthy = min(length, steps * (status.ledger.step_seconds or length))
        is_slow = length - healthy > _SLOW_SHARE * length
        books.lag_seconds = round(books.lag_seconds + length - healthy, 3) if is_slow else 0.0
        if status.stragglers.suspects:
            self._move(Use.KEPT, "slowed", books.lag_seconds)
            books.lag_seconds = 0.0
        books.step, books.saving_seconds = mark.step, max(books.saving_seconds, round(mark.saving_seconds, 3))
        books.step_seconds = round(healthy / steps, 6)

    def _move(self, source: str, target: str, seconds: float) -> float:
        seconds = round(min(max(seconds, 0.0), max(getattr(self.seconds, source), 0.0)), 3)
        self._add(source, -seconds)
        self._add(target, seconds)
        return seconds

    def _add(self, bucket: str, seconds: float) -> None:
        setattr(self.seconds, bucket, getattr(self.seconds, bucket) + seconds)
