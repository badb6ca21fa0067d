"""Follows a rank through its steps. It knows nothing of torch, and none of its methods raises.

Forward lasts from a model's call to the backward pass, so it has the loss. What lies between the passes is a *gap*,
which is named by what ends it: `data` by a forward pass, `optimizer` by an update. Waits for other ranks interrupt any
of these. So do saves and evaluation, which are set *aside* and don't count towards the step at all.

The user's own named sections. This imports no torch, and does nothing until the hooks are installed.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from threading import get_ident

from trainer_sidecar.protocol.rank_file import BUILT_IN_SECTIONS
from trainer_sidecar.protocol.timings import GPU_SECTION, MAX_SECTION_CHARACTERS
from trainer_sidecar.telemetry.patches import hide, hide_methods
from trainer_sidecar.telemetry.timeline import (
    BACKWARD,
    DATA,
    EXCLUDED,
    FORWARD,
    OPTIMIZER,
    WAITING,
    Clock,
    HostClock,
    Span,
    Timeline,
    TimingPublisher,
    print_warning,
)

WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
_MAX_MARKS = 20_000
_WAITING, _ASIDE = Span(WAITING), Span(EXCLUDED)


class SectionTimer:
    def __init__(self) -> None:
        # The hooks fill these in.
        self.choose_clock: Callable[[], Clock] = HostClock
        self.listen: Callable[[bool], None] = lambda is_on: None  # for the next call of a model
        self.works_for_backward: Callable[[], bool] = lambda: False  # said of the calling thread
        self.profiles_next: Callable[[int, Timeline | None, Clock, TimingPublisher], bool] = lambda *_: False
        self._forget()

    def _forget(self) -> None:
        self.publisher = TimingPublisher()
        self.timeline: Timeline | None = None  # None while a step is not measured
        self.finished_steps = 0
        self.is_capturing = False
        self.has_captured_waits = False
        self.on_next_forward: Callable[[], None] | None = None
        self.on_wait: Callable[[bool], None] | None = None  # hears of each wait's two ends, also in untimed steps
        self._is_suspended = False
        self._path: str | None = None
        self._clock: Clock | None = None
        self._thread = 0
        self._span = Span(DATA)
        self._named: tuple[int, ...] = ()
        self._waits = self._asides = self._backwards = 0
        self._is_in_gap = self._aside_disturbs = True
        self.is_updating = self.follows_backward = self._follows_evaluation = False
        self._put_off: int | None = None

    def forget_in_forks(self) -> None:
        def forget() -> None:
            self._inherited = vars(self).copy()  # a child must not destroy its parent's CUDA events
            self._forget()
            self.listen(False)

        os.register_at_fork(after_in_child=forget)

    def attach(self, path: str, report_seconds: float = 0.0) -> None:
        """Time this process from its next step on, into files that begin with `path`."""
        self._path, self.publisher.report_seconds = path, report_seconds

    def disable(self, error: Exception) -> None:
        if was_on := self._path:  # after an error of CUDA's, freeing each of their events would log it again
            self._abandoned = self.timeline, self.publisher.unread()
        self._path = self.timeline = None
        with contextlib.suppress(Exception):
            self.listen(False)
            self.publisher.close()
            if was_on:
                print_warning(f"this rank's steps are no longer timed: {error!r:.100}")

    def mark_unreliable(self, reason: str) -> None:
        if not self.publisher.notes.unreliable_reason:
            try:
                self.publisher.update_metadata(unreliable_reason=reason)
            except Exception as error:
                self.disable(error)

    # Steps.

    def end_step(self, number: int) -> None:
        self.finished_steps = number
        if self._path is None or self.is_capturing:
            return
        if self._backwards:  # an optimizer that runs in backward's hooks
            self._put_off = number
            return
        try:
            self._turn_over(self._path, number)
        except Exception as error:
            self.disable(error)

    def _turn_over(self, path: str, number: int) -> None:
        if self._clock is None:
            self._clock = self.choose_clock()
            self.publisher.open(path)
        if timeline := self.timeline:
            timeline.stamps.append(self._clock.stamp())
            timeline.number, timeline.ended_at = number, time.monotonic()
            self.publisher.add(self._clock, timeline)
        self.timeline = None
        self.publisher.publish()
        is_profiled = self.profiles_next(number, timeline, self._clock, self.publisher)
        self._thread = get_ident()
        self.is_updating = self.follows_backward = False
        if is_profiled or (number >= WARM_UP_STEPS and not self._is_suspended and self.publisher.wants(number + 1)):
            self._clock.follow()
            self.timeline = Timeline(is_profiled)
        self._enter(DATA, is_gap=True)

    def set_capturing(self, is_capturing: bool) -> None:
        self.is_capturing = is_capturing
        self.drop_step()

    def suspend(self, is_suspended: bool) -> None:
        """A profiler slows its rank, which would then pass for a straggler."""
        self._is_suspended = is_suspended
        self.drop_step()

    def drop_step(self) -> None:
        self.timeline = self.on_next_forward = None
        self.listen(False)

    def await_forward(self, then: Callable[[], None] | None) -> None:
        """Call `then` once, before the next forward pass, whether or not that is timed. None calls it off."""
        self.on_next_forward = then
        self.resume_listening()

    # Their parts.

    @property
    def awaits_forward(self) -> bool:
        return self.timeline is not None and self._is_in_gap and not self._asides and get_ident() == self._thread

    def begin_forward(self) -> None:
        if self.awaits_forward and self._clock:
            self._span.kind = DATA
            try:
                self._clock.follow()
                self.publisher.publish()  # with long steps, the end of this one would be late for the last one
            except Exception as error:
                self.disable(error)
            self._enter(FORWARD)

    def begin_backward(self) -> bool:
        """Say whether `end_backward` must follow."""
        self.has_captured_waits |= self.is_capturing
        if not (self.timeline or self.on_wait) or not self._is_training_thread():
            return False
        self._backwards += 1
        if self._backwards == 1:
            if self._is_in_gap:  # a second loss, or a model that is no module
                self._span.kind = FORWARD
            self._enter(BACKWARD)
        return True

    def end_backward(self, was_waiting: bool) -> None:
        self._backwards -= 1
        self._waits -= was_waiting
        if was_waiting and self.on_wait:
            self.on_wait(False)
        if self._backwards:
            self._mark()
            return
        self.follows_backward = True
        self._enter(OPTIMIZER, is_gap=True)
        if (number := self._put_off) is not None:
            self._put_off = None
            self.end_step(number)

    def begin_update(self) -> None:
        if self.timeline and not self._backwards and get_ident() == self._thread:
            self.is_updating = True
            if self._span.kind == DATA:  # a second optimizer, or one that runs the passes in a closure
                self._enter(OPTIMIZER, is_gap=True)

    def end_update(self) -> None:
        if self.timeline and not self._backwards and get_ident() == self._thread:
            if self._is_in_gap or self.follows_backward:  # a compiled update looks like a forward pass at first
                self._span.kind = OPTIMIZER
            self.is_updating = self.follows_backward = False
            self._enter(DATA, is_gap=True)

    # What interrupts them. Each `begin` says whether its `end` must follow.

    def begin_wait(self) -> bool:
        self.has_captured_waits |= self.is_capturing
        if not (self.timeline or self.on_wait) or self._waits or self._asides or not self._is_training_thread():
            return False
        self._waits += 1
        self._mark()
        if self.on_wait:
            self.on_wait(True)
        return True

    def end_wait(self) -> None:
        self._waits -= 1
        if self.on_wait:
            self.on_wait(False)
        self._mark()

    def begin_excluded(self, disturbs: bool = True) -> bool:
        if self._thread not in (0, get_ident()):
            return False
        self._asides += 1
        if self._asides == 1:
            self._aside_disturbs = disturbs
            self.listen(False)
            self._mark()
        return True

    def end_excluded(self) -> None:
        self._asides -= 1
        if not self._asides:
            self._mark()
            self.resume_listening()

    @property
    def is_evaluating(self) -> bool:
        return self.timeline is not None and self._span.kind == EXCLUDED

    def begin_evaluation(self) -> None:
        """It ends with `end_evaluation`, or with whatever part of a step comes next."""
        if self._follows_evaluation:  # this gap only fetched a batch to evaluate
            self._span.kind = EXCLUDED
        if self.timeline:
            self.timeline.is_disturbed = True
        self._enter(EXCLUDED)

    def end_evaluation(self) -> None:
        if self._span.kind == EXCLUDED:
            self._enter(OPTIMIZER if self.follows_backward else DATA, is_gap=True)
            self._follows_evaluation = True

    def begin_section(self, name: str) -> int | None:
        if self._path is None or not (self._thread == 0 or self._is_training_thread()):
            return None
        try:
            place = self.publisher.section_index(name)
        except Exception as error:
            self.disable(error)
            return None
        if place is not None:
            self._named += (place,)
            self._mark()
        return place

    def end_section(self, place: int) -> None:
        if place in self._named:
            index = self._named.index(place)
            self._named = self._named[:index] + self._named[index + 1 :]
            self._mark()

    # Inside.

    def resume_listening(self) -> None:
        is_timing = self.timeline is not None and self._is_in_gap and not self._asides
        self.listen(is_timing or self.on_next_forward is not None)

    def _is_training_thread(self) -> bool:
        """On a GPU, autograd's threads take over from the one that called backward. Any other may wait at will."""
        return get_ident() == self._thread or (self._backwards > 0 and self.works_for_backward())

    def _enter(self, kind: int, is_gap: bool = False) -> None:
        self._span, self._is_in_gap, self._follows_evaluation = Span(kind), is_gap, False
        self._mark()
        self.resume_listening()

    def _mark(self) -> None:
        if (timeline := self.timeline) is None or self._clock is None:
            return
        try:
            timeline.stamps.append(self._clock.stamp())
        except Exception as error:
            self.disable(error)
            return
        if self._asides and self._aside_disturbs:
            timeline.is_disturbed = True
        timeline.spans.append(_ASIDE if self._asides else _WAITING if self._waits else self._span)
        timeline.named.append(self._named)
        if len(timeline.stamps) > _MAX_MARKS:
            self.drop_step()


timer = SectionTimer()


NVRX_PREFIX = "nvrx/"
_RESERVED = (*BUILT_IN_SECTIONS, GPU_SECTION)

_connection: tuple[SectionTimer, Callable[[], bool]] | None = None


def section(name: str) -> AbstractContextManager[None]:
    """Time a part of each step under a name of your own, without its waits for other ranks.

        with section("augment"):
            batch = augment(batch)

    It does nothing outside a ResilientTrainingJob, in compiled code, and off the thread that trains.
    """
    if not isinstance(name, str):
        raise TypeError(f"a section's name must be a string, not {type(name).__name__}")
    if not 0 < len(name) <= MAX_SECTION_CHARACTERS or not name.isprintable() or name.isspace():
        raise ValueError(f"a section's name must have 1 to {MAX_SECTION_CHARACTERS} printable characters, not {name!r}")
    if name in _RESERVED or name.startswith(NVRX_PREFIX):
        raise ValueError(f"rtj times a section named {name!r} by itself: give yours another name")
    if _connection is None:
        return nullcontext()
    timer, is_traced = _connection
    return nullcontext() if is_traced() else _Section(timer, name)


def connect(timer: SectionTimer, is_traced: Callable[[], bool]) -> None:
    global _connection
    hide(section, with_callees=True)
    hide_methods(_Section)
    _connection = timer, is_traced


class _Section:
    def __init__(self, timer: SectionTimer, name: str) -> None:
        self._timer = timer
        self._name = name
        self._places: list[int | None] = []

    def __enter__(self) -> None:
        self._places.append(self._timer.begin_section(self._name))

    def __exit__(self, *_: object) -> None:
        if (place := self._places.pop()) is not None:
            self._timer.end_section(place)
