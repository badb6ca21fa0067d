"""Follows a rank's steps, and captures those that were ordered. None of its public methods raises.

The two ways to capture steps, and which of them a rank can use.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol

from trainer_sidecar.protocol.profiling import NSYS_REPORT_ENV, Mailbox, ProfileRequest, Trace, TraceState, matches
from trainer_sidecar.telemetry.cuda import gpu_in_use
from trainer_sidecar.telemetry.patches import bracket
from trainer_sidecar.telemetry.sections import SectionTimer
from trainer_sidecar.telemetry.timeline import print_warning

_LOOK_SECONDS = 0.1
_MAX_NOTE_CHARACTERS = 400


@dataclass
class _Capture:
    tool: ProfilerBackend
    trace: Trace


class StepProfiler:
    """`pausing` tells the supervisor that a wait is no hang."""

    def __init__(
        self,
        mailbox: Mailbox,
        toolbox: BackendSelector,
        timer: SectionTimer,
        pausing: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._mailbox = mailbox
        self._toolbox = toolbox
        self._timer = timer
        self._pausing = pausing
        self._order: ProfileRequest | None = None
        self._next_look = 0.0
        self._capture: _Capture | None = None
        self._handled: dict[tuple[int, int], Trace] = {}

    def begin_step(self, number: int, rank: int) -> None:
        if (now := time.monotonic()) >= self._next_look:
            self._next_look = now + _LOOK_SECONDS
            with contextlib.suppress(Exception):
                order = self._mailbox.order()
                self._order = order if order and matches(order.workers, rank) else None
        if self._order or self._capture:
            try:
                self._follow(self._order, number, rank)
            except Exception as error:
                self._give_up(error)

    def end_step(self, number: int) -> None:
        if (capture := self._capture) is None:
            return
        try:
            capture.tool.end_step()
            capture.trace = replace(capture.trace, last_step=number)
            if number + 1 >= capture.trace.stop and not self._toolbox.is_recording_a_graph:
                self._finish()
        except Exception as error:
            self._give_up(error)

    def finish(self, note: str = "") -> None:
        """Write what has been captured. Without a `note` to say why, it is because training has ended."""
        try:
            self._finish(note, is_cut_short=not note)
        except Exception as error:
            self._give_up(error)

    def start_over(self) -> None:
        """What has been counted so far were no steps."""
        self._discard()
        for trace in self._handled.values():
            with contextlib.suppress(OSError):
                self._mailbox.withdraw(trace)
        self._handled.clear()

    def _follow(self, order: ProfileRequest | None, number: int, rank: int) -> None:
        steps = order and (order.start, order.stop)
        if capture := self._capture:
            if steps == (capture.trace.start, capture.trace.stop):
                capture.tool.begin_step(number)
            elif not self._toolbox.is_recording_a_graph:
                # Another capture waits for the next step: torch may still be in a scope that this one has recorded.
                self._finish("the request was changed while it was being captured")
        elif order and number >= order.start and steps not in self._handled and not self._toolbox.is_recording_a_graph:
            self._start(order, number, rank)

    def _start(self, order: ProfileRequest, number: int, rank: int) -> None:
        trace = Trace(
            rank, order.start, order.stop, state=TraceState.CAPTURING, first_step=number, last_step=number - 1
        )
        self._post(trace)  # first, so that a profiler that kills the rank is not tried for ever
        try:
            if number >= order.stop:
                raise ProfilerUnavailable(f"these steps were already past, at step {number}; ask for later ones")
            tool = self._toolbox.choose(os.path.join(order.path, order.file_stem(rank, os.getpid())))
            self._toolbox.await_device()
            with self._pausing():
                tool.start()
        except Exception as error:
            self._fail(trace, error)
            return
        late = f"the capture could begin only at step {number}" if number > order.start and not order.is_retry else ""
        self._capture = _Capture(tool, replace(trace, note=tool.note or late))
        self._timer.suspend(True)
        tool.begin_step(number)

    def _finish(self, note: str = "", is_cut_short: bool = False) -> None:
        if (capture := self._capture) is None:
            return
        trace = replace(capture.trace, is_cut_short=is_cut_short, note=note or capture.trace.note)
        if trace.last_step < trace.first_step:
            self._discard()
            self._post(replace(trace, state=TraceState.FAILED, note=note or "no step was finished"))
            return
        capture.tool.end_step()
        self._toolbox.await_device()  # outside the pause, since this can be a real hang
        with self._pausing():
            capture.tool.stop()
            self._capture = None
            self._timer.suspend(False)
            try:
                path = capture.tool.write()
            except Exception as error:
                self._fail(trace, error)
                return
        self._post(replace(trace, state=TraceState.WRITTEN, path=path))

    def _discard(self) -> None:
        capture, self._capture = self._capture, None
        if capture:
            self._timer.suspend(False)
            for undo in (capture.tool.end_step, capture.tool.stop):
                with contextlib.suppress(Exception), self._pausing():
                    undo()

    def _give_up(self, error: Exception) -> None:
        if capture := self._capture:
            self._discard()
            self._fail(capture.trace, error)

    def _fail(self, trace: Trace, error: Exception) -> None:
        note = str(error) if isinstance(error, ProfilerUnavailable) else f"{type(error).__name__}: {error}"
        note = " ".join(note.split())[:_MAX_NOTE_CHARACTERS]
        self._post(replace(trace, state=TraceState.FAILED, note=note))
        with contextlib.suppress(Exception):
            print_warning(f"rank {trace.rank} has no trace of steps {trace.start} to {trace.stop - 1}: {note}")

    def _post(self, trace: Trace) -> None:
        self._handled[trace.start, trace.stop] = trace
        with contextlib.suppress(OSError):
            self._mailbox.post_trace(trace)


_STEP_LABEL = "ProfilerStep#{}"  # torch's own, by which trace viewers find the steps
_NSYS_PATTERN = re.compile(r"%q\{\w+\}|%[hn]")
_REPORT_SECONDS = 5.0


class ProfilerUnavailable(Exception):
    """The message says why this rank can't be profiled now."""


class ProfilerBackend(Protocol):
    note: str  # what the trace will lack

    def start(self) -> None: ...

    def begin_step(self, number: int) -> None: ...

    def end_step(self) -> None: ...

    def stop(self) -> None: ...

    def write(self) -> str:
        """Return the path of the trace."""


class Nsight:
    """Opens and closes the capture range of the nsys that this process runs under."""

    note = ""

    def __init__(self, cuda: Any, path: str) -> None:
        self._cuda = cuda
        self._range: int | None = None
        self._path = path

    def start(self) -> None:
        self._cuda.profiler.start()

    def begin_step(self, number: int) -> None:
        # Not a push: the step may end within one of the script's own ranges.
        self._range = self._cuda.nvtx.range_start(_STEP_LABEL.format(number))

    def end_step(self) -> None:
        opened, self._range = self._range, None
        if opened is not None:
            self._cuda.nvtx.range_end(opened)

    def stop(self) -> None:
        self._cuda.profiler.stop()

    def write(self) -> str:
        """nsys holds the end of a range back until it has written the report, but a volume may be slow to show it."""
        deadline = time.monotonic() + _REPORT_SECONDS
        while not (found := glob.glob(_NSYS_PATTERN.sub("*", glob.escape(self._path)))):
            if time.monotonic() > deadline:
                raise ProfilerUnavailable(f"nsys has not written {self._path}, though it may yet when the rank exits")
            time.sleep(0.1)
        return max(found, key=os.path.getmtime)


class TorchProfiler:
    def __init__(self, torch: Any, path: str, with_devices: bool, note: str = "") -> None:
        self._torch = torch
        self._with_devices = with_devices
        self._profile: Any = None
        self._label: Any = None
        self._path, self.note = path, note

    def start(self) -> None:
        folder, profiler = os.path.dirname(self._path), self._torch.profiler
        os.makedirs(folder, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise ProfilerUnavailable(f"{folder} can't be written to")
        self._profile = profiler.profile(activities=None if self._with_devices else [profiler.ProfilerActivity.CPU])
        self._profile.start()

    def begin_step(self, number: int) -> None:
        self._label = self._torch.profiler.record_function(_STEP_LABEL.format(number))
        self._label.__enter__()

    def end_step(self) -> None:
        label, self._label = self._label, None
        if label is not None:
            label.__exit__(None, None, None)

    def stop(self) -> None:
        self._profile.stop()

    def write(self) -> str:
        self._profile.export_chrome_trace(self._path)
        if not os.path.exists(self._path):  # torch only logs that
            raise ProfilerUnavailable(f"torch.profiler could not write {self._path}")
        return self._path


class BackendSelector:
    """A process has one profiler at a time, and the script's own comes first."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._has_used_nsys = self._is_taken = False

    def watch_script(self, give_way: Callable[[], None]) -> None:
        """`give_way` is called before any profiler of torch's starts, ours included."""

        def take() -> bool:
            give_way()
            self._is_taken = True
            return False

        def release() -> None:
            self._is_taken = False

        bracket(self._torch.autograd.profiler, "_prepare_profiler", take, release)
        bracket(self._torch.autograd.profiler, "_disable_profiler", lambda: True, release)

    def choose(self, stem: str) -> ProfilerBackend:
        torch, report = self._torch, os.environ.get(NSYS_REPORT_ENV)
        uses_cuda = torch.cuda.is_initialized()
        if report and uses_cuda and not self._has_used_nsys:
            self._has_used_nsys = True
            return Nsight(torch.cuda, report)
        if self._is_taken or torch.autograd._profiler_enabled():
            raise ProfilerUnavailable("the script is running a profiler of its own")
        path = f"{stem}.pt.trace.json"
        if report and uses_cuda:
            note = "the trace has no kernels, since nsys keeps the GPU and captures one range; restart for another"
            return TorchProfiler(torch, path, with_devices=False, note=note)
        # Tracing CUDA would give a context to a rank that has none.
        return TorchProfiler(torch, path, with_devices=uses_cuda or not (report or torch.cuda.is_available()))

    @property
    def is_in_backward(self) -> bool:
        return bool(self._torch._C._current_graph_task_id() != -1)

    @property
    def is_recording_a_graph(self) -> bool:
        return bool(self._torch.cuda.is_initialized() and self._torch.cuda.is_current_stream_capturing())

    def await_device(self) -> None:
        """The host runs ahead, so without this a capture would have the kernels of other steps."""
        if (gpu := gpu_in_use(self._torch)) is not None:
            self._torch.cuda.synchronize(gpu)
