"""Profiles the range of steps that `spec.profiling` asks for, in scripts that know nothing of rtj too.

`StepProfiler` polls for the supervisor's request at step boundaries, and publishes what became of each trace. The
backend is Nsight Systems if the supervisor started this rank under nsys, and otherwise `torch.profiler`.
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

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol.profiling import NSYS_REPORT_ENV, ProfileRequest, Trace, TraceState, matches
from trainer_sidecar.telemetry.cuda import gpu_in_use
from trainer_sidecar.telemetry.sections import SectionTimer
from trainer_sidecar.telemetry.timeline import print_warning

_POLL_SECONDS = 0.1  # between checks for a new request
_MAX_NOTE_CHARACTERS = 400
_PUBLISHED_TRACES = 8  # the newest
_STEP_LABEL = "ProfilerStep#{}"  # torch's own label, by which trace viewers find the steps
_NSYS_PATTERN = re.compile(r"%q\{\w+\}|%[hn]")
_NSYS_REPORT_SECONDS = 5.0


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


@dataclass
class _Capture:
    backend: ProfilerBackend
    trace: Trace


class StepProfiler:
    """Starts and stops a backend at the boundaries of the requested steps. No public method raises.

    `paused` tells hang detection that the time spent in a backend is not a stall.
    """

    def __init__(
        self,
        read_request: Callable[[], ProfileRequest | None],
        publish: Callable[[tuple[Trace, ...]], None],
        backends: BackendSelector,
        timer: SectionTimer,
        paused: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._read_request = read_request
        self._publish = publish
        self._backends = backends
        self._timer = timer
        self._paused = paused
        self._request: ProfileRequest | None = None
        self._next_poll = 0.0
        self._capture: _Capture | None = None
        self._traces: dict[tuple[int, int], Trace] = {}  # by range. Each range is tried once

    def begin_step(self, number: int, rank: int) -> None:
        if (now := time.monotonic()) >= self._next_poll:
            self._next_poll = now + _POLL_SECONDS
            with contextlib.suppress(Exception):
                request = self._read_request()
                self._request = request if request and matches(request.workers, rank) else None
        if self._request or self._capture:
            try:
                self._apply_request(self._request, number, rank)
            except Exception as error:
                self._abort(error)

    def end_step(self, number: int) -> None:
        if (capture := self._capture) is None:
            return
        try:
            capture.backend.end_step()
            capture.trace = replace(capture.trace, last_step=number)
            if number + 1 >= capture.trace.stop and not self._backends.is_capturing_a_graph:
                self._finish()
        except Exception as error:
            self._abort(error)

    def finish(self, note: str = "") -> None:
        """Write what has been captured. `note` says why, unless it is because training has ended."""
        try:
            self._finish(note, is_cut_short=not note)
        except Exception as error:
            self._abort(error)

    def discard_all(self) -> None:
        """Forget every capture so far, because what was counted turned out not to be steps."""
        self._discard()
        self._traces.clear()
        self._publish_traces()

    def _apply_request(self, request: ProfileRequest | None, number: int, rank: int) -> None:
        steps = request and (request.start, request.stop)
        if capture := self._capture:
            if steps == (capture.trace.start, capture.trace.stop):
                capture.backend.begin_step(number)
            elif not self._backends.is_capturing_a_graph:
                # The next capture waits for the next step: torch may still be in a scope that this one has recorded.
                self._finish("the request was changed while it was being captured")
            return
        is_due = request is not None and number >= request.start and steps not in self._traces
        if request and is_due and not self._backends.is_capturing_a_graph:
            self._start(request, number, rank)

    def _start(self, request: ProfileRequest, number: int, rank: int) -> None:
        trace = Trace(
            rank, request.start, request.stop, state=TraceState.CAPTURING, first_step=number, last_step=number - 1
        )
        self._record(trace)  # first, so that a profiler that kills the rank is not tried for ever
        try:
            if number >= request.stop:
                raise ProfilerUnavailable(f"these steps were already past, at step {number}; ask for later ones")
            backend = self._backends.choose(os.path.join(request.path, request.file_stem(rank, os.getpid())))
            self._backends.synchronize()
            with self._paused():
                backend.start()
        except Exception as error:
            self._record_failure(trace, error)
            return
        is_late = number > request.start and not request.is_retry
        note = backend.note or (f"the capture could begin only at step {number}" if is_late else "")
        self._capture = _Capture(backend, replace(trace, note=note))
        self._timer.set_suspended(True)
        backend.begin_step(number)

    def _finish(self, note: str = "", is_cut_short: bool = False) -> None:
        if (capture := self._capture) is None:
            return
        trace = replace(capture.trace, is_cut_short=is_cut_short, note=note or capture.trace.note)
        if trace.last_step < trace.first_step:
            self._discard()
            self._record(replace(trace, state=TraceState.FAILED, note=note or "no step was finished"))
            return
        capture.backend.end_step()
        self._backends.synchronize()  # outside the pause, since this can be a real hang
        with self._paused():
            capture.backend.stop()
            self._capture = None
            self._timer.set_suspended(False)
            try:
                path = capture.backend.write()
            except Exception as error:
                self._record_failure(trace, error)
                return
        self._record(replace(trace, state=TraceState.WRITTEN, path=path))

    def _discard(self) -> None:
        capture, self._capture = self._capture, None
        if capture:
            self._timer.set_suspended(False)
            for undo in (capture.backend.end_step, capture.backend.stop):
                with contextlib.suppress(Exception), self._paused():
                    undo()

    def _abort(self, error: Exception) -> None:
        if capture := self._capture:
            self._discard()
            self._record_failure(capture.trace, error)

    def _record_failure(self, trace: Trace, error: Exception) -> None:
        note = str(error) if isinstance(error, ProfilerUnavailable) else f"{type(error).__name__}: {error}"
        note = " ".join(note.split())[:_MAX_NOTE_CHARACTERS]
        self._record(replace(trace, state=TraceState.FAILED, note=note))
        with contextlib.suppress(Exception):
            print_warning(f"rank {trace.rank} has no trace of steps {trace.start} to {trace.stop - 1}: {note}")

    def _record(self, trace: Trace) -> None:
        self._traces[trace.start, trace.stop] = trace
        self._publish_traces()

    def _publish_traces(self) -> None:
        with contextlib.suppress(ValueError):
            self._publish(tuple(self._traces.values())[-_PUBLISHED_TRACES:])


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
        # Not `range_push`: the step may end within one of the script's own ranges.
        self._range = self._cuda.nvtx.range_start(_STEP_LABEL.format(number))

    def end_step(self) -> None:
        opened, self._range = self._range, None
        if opened is not None:
            self._cuda.nvtx.range_end(opened)

    def stop(self) -> None:
        self._cuda.profiler.stop()

    def write(self) -> str:
        """nsys has written the report by the time that `stop` returns, but a volume may be slow to show it."""
        deadline = time.monotonic() + _NSYS_REPORT_SECONDS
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
        if not os.path.exists(self._path):  # torch logs that failure, and does not raise
            raise ProfilerUnavailable(f"torch.profiler could not write {self._path}")
        return self._path


class BackendSelector:
    """Chooses the backend that this rank can use now. A process has one profiler, and the script's own comes first."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._has_used_nsys = False
        self.is_torch_profiler_busy = False  # in any thread, and already while it warms up

    def choose(self, stem: str) -> ProfilerBackend:
        torch, report = self._torch, os.environ.get(NSYS_REPORT_ENV)
        uses_cuda = torch.cuda.is_initialized()
        if report and uses_cuda and not self._has_used_nsys:
            self._has_used_nsys = True
            return Nsight(torch.cuda, report)
        if self.is_torch_profiler_busy or torch_compat.PROFILER_ENABLED.find()():
            raise ProfilerUnavailable("the script is running a profiler of its own")
        path = f"{stem}.pt.trace.json"
        if report and uses_cuda:
            note = "the trace has no kernels, since nsys keeps the GPU and captures one range; restart for another"
            return TorchProfiler(torch, path, with_devices=False, note=note)
        # Tracing CUDA would give a context to a rank that has none.
        return TorchProfiler(torch, path, with_devices=uses_cuda or not (report or torch.cuda.is_available()))

    @property
    def is_capturing_a_graph(self) -> bool:
        return bool(self._torch.cuda.is_initialized() and self._torch.cuda.is_current_stream_capturing())

    def synchronize(self) -> None:
        """Wait for the GPU. The host runs ahead, so without this a capture would have the kernels of other steps."""
        if (gpu := gpu_in_use(self._torch)) is not None:
            self._torch.cuda.synchronize(gpu)
