"""Divides a rank's steps into sections, so that its computing can be told from its waits for other ranks.

`SectionTimer` is a state machine that knows nothing of torch. `timing_hooks.py` calls it at each boundary, and it makes
a mark on the step's `Timeline`. `forward` lasts from a model's call to the backward pass, so it includes the loss. The
time between passes is a *gap*, which is named by what ends it: `data` by a forward pass, `optimizer` by an update.
A wait for another rank interrupts any of these. So does a save or an evaluation, whose time is *excluded*.

`section` lets a script add sections of its own. This module does not import torch.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable
from threading import get_ident

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol.telemetry_file import BUILT_IN_SECTIONS, TelemetryFile
from trainer_sidecar.protocol.timings import GPU_SECTION, MAX_SECTION_CHARACTERS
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

NVRX_PREFIX = "nvrx/"
WARM_UP_STEPS = 2  # DDP rebuilds its buckets in the second
_MAX_MARKS = 20_000  # in one step
_RESERVED_NAMES = (*BUILT_IN_SECTIONS, GPU_SECTION)
_WAITING_SPAN, _EXCLUDED_SPAN = Span(WAITING), Span(EXCLUDED)


class SectionTimer:
    """Tracks which section the training thread is in. No method raises: an error turns timing off for the process.

    A `begin_` method that returns a bool says with it whether the matching `end_` method must be called.
    """

    def __init__(self) -> None:
        # `timing_hooks.install` fills these in.
        self.choose_clock: Callable[[], Clock] = HostClock
        self.set_module_hook: Callable[[bool], None] = lambda is_on: None  # which notices the next call of a model
        self.is_in_backward: Callable[[], bool] = lambda: False  # of the calling thread
        self.sample_kernels: Callable[[int, Timeline | None, Clock, TimingPublisher], bool] = lambda *_: False
        self._reset()

    def _reset(self) -> None:
        self.publisher = TimingPublisher()
        self.timeline: Timeline | None = None  # None during a step that is not timed
        self.finished_steps = 0
        self.is_capturing = False  # a CUDA graph
        self.has_captured_waits = False
        self.on_next_forward: Callable[[], None] | None = None
        self.on_wait: Callable[[bool], None] | None = None  # called at both ends of each wait, in untimed steps too
        self._is_suspended = False
        self._file: TelemetryFile | None = None
        self._clock: Clock | None = None
        self._training_thread = 0
        self._span = Span(DATA)
        self._named: tuple[int, ...] = ()
        self._wait_depth = self._excluded_depth = self._backward_depth = 0
        self._is_in_gap = self._exclusion_disturbs = True
        self.is_updating = self.is_after_backward = self._is_after_evaluation = False
        self._deferred_step: int | None = None

    def reset_in_forks(self) -> None:
        def reset() -> None:
            self._parents_state = vars(self).copy()  # a child must not destroy its parent's CUDA events
            self._reset()
            self.set_module_hook(False)

        os.register_at_fork(after_in_child=reset)

    def attach(self, file: TelemetryFile, report_seconds: float = 0.0) -> None:
        """Time this process from its next step on, and publish the timings in `file`."""
        self._file, self.publisher.report_seconds = file, report_seconds

    def disable(self, error: Exception) -> None:
        if was_on := self._file is not None:  # after a CUDA error, freeing each event would log that error again
            self._abandoned = self.timeline, self.publisher.pending()
        self._file = self.timeline = None
        with contextlib.suppress(Exception):
            self.set_module_hook(False)
            self.publisher.close()
            if was_on:
                print_warning(f"this rank's steps are no longer timed: {error!r:.100}")

    def mark_unreliable(self, reason: str) -> None:
        """Say that waits may be counted as computing, so that the operator names no straggler from the sections."""
        if not self.publisher.metadata.unreliable_reason:
            try:
                self.publisher.update_metadata(unreliable_reason=reason)
            except Exception as error:
                self.disable(error)

    # Steps.

    def end_step(self, number: int) -> None:
        self.finished_steps = number
        if self._file is None or self.is_capturing:
            return
        if self._backward_depth:  # an optimizer that runs in backward's hooks
            self._deferred_step = number
            return
        try:
            self._start_next_step(self._file, number)
        except Exception as error:
            self.disable(error)

    def _start_next_step(self, file: TelemetryFile, finished: int) -> None:
        if self._clock is None:
            self._clock = self.choose_clock()
            self.publisher.open(file)
        if timeline := self.timeline:
            timeline.stamps.append(self._clock.stamp())
            timeline.number, timeline.ended_at = finished, time.monotonic()
            self.publisher.add(self._clock, timeline)
        self.timeline = None
        self.publisher.publish_ready()
        is_profiled = self.sample_kernels(finished, timeline, self._clock, self.publisher)
        self._training_thread = get_ident()
        self.is_updating = self.is_after_backward = False
        may_time = finished >= WARM_UP_STEPS and not self._is_suspended
        if is_profiled or (may_time and self.publisher.should_time(finished + 1)):
            self._clock.use_current_stream()
            self.timeline = Timeline(is_profiled)
        self._enter(DATA, is_gap=True)

    def set_capturing(self, is_capturing: bool) -> None:
        self.is_capturing = is_capturing
        self.drop_step()

    def set_suspended(self, is_suspended: bool) -> None:
        """Time no steps while a profiler runs. It slows its rank, which would then pass for a straggler."""
        self._is_suspended = is_suspended
        self.drop_step()

    def drop_step(self) -> None:
        """Stop timing the present step."""
        self.timeline = self.on_next_forward = None
        self.set_module_hook(False)

    def call_before_next_forward(self, callback: Callable[[], None] | None) -> None:
        """Call `callback` once, whether or not the next forward pass is timed. None cancels the call."""
        self.on_next_forward = callback
        self.update_module_hook()

    # The built-in sections.

    @property
    def awaits_forward(self) -> bool:
        return self._is_timing_a_gap and get_ident() == self._training_thread

    def begin_forward(self) -> None:
        if self.awaits_forward and self._clock:
            self._span.kind = DATA
            try:
                self._clock.use_current_stream()
                self.publisher.publish_ready()  # with long steps, the end of this one would be late for the last one
            except Exception as error:
                self.disable(error)
            self._enter(FORWARD)

    def begin_backward(self) -> bool:
        self.has_captured_waits |= self.is_capturing
        if not (self.timeline or self.on_wait) or not self._is_training_thread():
            return False
        self._backward_depth += 1
        if self._backward_depth == 1:
            if self._is_in_gap:  # a second loss, or a model that is not a module
                self._span.kind = FORWARD
            self._enter(BACKWARD)
        return True

    def end_backward(self, was_waiting: bool) -> None:
        self._backward_depth -= 1
        self._wait_depth -= was_waiting
        if was_waiting and self.on_wait:
            self.on_wait(False)
        if self._backward_depth:
            self._mark()
            return
        self.is_after_backward = True
        self._enter(OPTIMIZER, is_gap=True)
        if (number := self._deferred_step) is not None:
            self._deferred_step = None
            self.end_step(number)

    def begin_update(self) -> None:
        if self.timeline and not self._backward_depth and get_ident() == self._training_thread:
            self.is_updating = True
            if self._span.kind == DATA:  # a second optimizer, or one that runs the passes in a closure
                self._enter(OPTIMIZER, is_gap=True)

    def end_update(self) -> None:
        if self.timeline and not self._backward_depth and get_ident() == self._training_thread:
            if self._is_in_gap or self.is_after_backward:  # a compiled update looks like a forward pass at first
                self._span.kind = OPTIMIZER
            self.is_updating = self.is_after_backward = False
            self._enter(DATA, is_gap=True)

    # What interrupts them.

    def begin_wait(self) -> bool:
        self.has_captured_waits |= self.is_capturing
        if not (self.timeline or self.on_wait) or self._wait_depth or self._excluded_depth:
            return False
        if not self._is_training_thread():
            return False
        self._wait_depth += 1
        self._mark()
        if self.on_wait:
            self.on_wait(True)
        return True

    def end_wait(self) -> None:
        self._wait_depth -= 1
        if self.on_wait:
            self.on_wait(False)
        self._mark()

    def begin_excluded(self, disturbs: bool = True) -> bool:
        """With `disturbs`, the whole step counts only in a report that has no undisturbed step."""
        if self._training_thread not in (0, get_ident()):
            return False
        self._excluded_depth += 1
        if self._excluded_depth == 1:
            self._exclusion_disturbs = disturbs
            self.set_module_hook(False)
            self._mark()
        return True

    def end_excluded(self) -> None:
        self._excluded_depth -= 1
        if not self._excluded_depth:
            self._mark()
            self.update_module_hook()

    @property
    def is_evaluating(self) -> bool:
        return self.timeline is not None and self._span.kind == EXCLUDED

    def begin_evaluation(self) -> None:
        """An evaluation ends with `end_evaluation`, or with whatever part of a step comes next."""
        if self._is_after_evaluation:  # this gap only fetched a batch to evaluate
            self._span.kind = EXCLUDED
        if self.timeline:
            self.timeline.is_disturbed = True
        self._enter(EXCLUDED)

    def end_evaluation(self) -> None:
        if self._span.kind == EXCLUDED:
            self._enter(OPTIMIZER if self.is_after_backward else DATA, is_gap=True)
            self._is_after_evaluation = True

    # The user's sections.

    def begin_section(self, name: str) -> int | None:
        """Return the index to pass to `end_section`, or None if the section is not timed."""
        if self._file is None or not (self._training_thread == 0 or self._is_training_thread()):
            return None
        try:
            index = self.publisher.register_section(name)
        except Exception as error:
            self.disable(error)
            return None
        if index is not None:
            self._named += (index,)
            self._mark()
        return index

    def end_section(self, index: int) -> None:
        if index in self._named:
            position = self._named.index(index)
            self._named = self._named[:position] + self._named[position + 1 :]
            self._mark()

    # Marks.

    def update_module_hook(self) -> None:
        self.set_module_hook(self._is_timing_a_gap or self.on_next_forward is not None)

    @property
    def _is_timing_a_gap(self) -> bool:
        return self.timeline is not None and self._is_in_gap and not self._excluded_depth

    def _is_training_thread(self) -> bool:
        """On a GPU, autograd's threads take over from the one that called backward. No other thread counts."""
        return get_ident() == self._training_thread or (self._backward_depth > 0 and self.is_in_backward())

    def _enter(self, kind: int, is_gap: bool = False) -> None:
        self._span, self._is_in_gap, self._is_after_evaluation = Span(kind), is_gap, False
        self._mark()
        self.update_module_hook()

    def _mark(self) -> None:
        if (timeline := self.timeline) is None or self._clock is None:
            return
        try:
            timeline.stamps.append(self._clock.stamp())
        except Exception as error:
            self.disable(error)
            return
        if self._excluded_depth:
            timeline.is_disturbed |= self._exclusion_disturbs
            timeline.spans.append(_EXCLUDED_SPAN)
        else:
            timeline.spans.append(_WAITING_SPAN if self._wait_depth else self._span)
        timeline.named.append(self._named)
        if len(timeline.stamps) > _MAX_MARKS:
            self.drop_step()


timer = SectionTimer()
_connection: tuple[SectionTimer, Callable[[], bool]] | None = None


def section(name: str) -> contextlib.AbstractContextManager[None]:
    """Time a part of each step under a name of your own, without its waits for other ranks.

        with section("augment"):
            batch = augment(batch)

    It does nothing outside a ResilientTrainingJob, in compiled code, and on any thread but the one that trains.
    """
    if not isinstance(name, str):
        raise TypeError(f"a section's name must be a string, not {type(name).__name__}")
    if not 0 < len(name) <= MAX_SECTION_CHARACTERS or not name.isprintable() or name.isspace():
        raise ValueError(f"a section's name must have 1 to {MAX_SECTION_CHARACTERS} printable characters, not {name!r}")
    if name in _RESERVED_NAMES or name.startswith(NVRX_PREFIX):
        raise ValueError(f"the section name {name!r} is reserved by rtj: choose another name")
    if _connection is None:
        return contextlib.nullcontext()
    connected, is_traced = _connection
    return contextlib.nullcontext() if is_traced() else _UserSection(connected, name)


def enable_user_sections(timer: SectionTimer, is_traced: Callable[[], bool]) -> None:
    global _connection
    torch_compat.hide_from_dynamo(section, with_callees=True)
    torch_compat.hide_methods_from_dynamo(_UserSection)
    _connection = timer, is_traced


class _UserSection:
    def __init__(self, timer: SectionTimer, name: str) -> None:
        self._timer = timer
        self._name = name
        self._indices: list[int | None] = []  # one for each time that it has been entered and not left

    def __enter__(self) -> None:
        self._indices.append(self._timer.begin_section(self._name))

    def __exit__(self, *_: object) -> None:
        if (index := self._indices.pop()) is not None:
            self._timer.end_section(index)
