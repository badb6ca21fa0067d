"""The two ways to capture steps, and which of them a rank can use."""

from __future__ import annotations

import glob
import os
import re
import time
from collections.abc import Callable
from typing import Any, Protocol

from trainer_sidecar.cuda import gpu_in_use
from trainer_sidecar.profiling.mailbox import REPORT_ENV
from trainer_sidecar.timing.patching import bracket

_STEP_LABEL = "ProfilerStep#{}"  # torch's own, by which trace viewers find the steps
_NSYS_PATTERN = re.compile(r"%q\{\w+\}|%[hn]")
_REPORT_SECONDS = 5.0


class Unavailable(Exception):
    """The message says why this rank can't be profiled now."""


class Tool(Protocol):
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
                raise Unavailable(f"nsys has not written {self._path}, though it may yet when the rank exits")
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
            raise Unavailable(f"{folder} can't be written to")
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
            raise Unavailable(f"torch.profiler could not write {self._path}")
        return self._path


class Toolbox:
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

    def choose(self, stem: str) -> Tool:
        torch, report = self._torch, os.environ.get(REPORT_ENV)
        uses_cuda = torch.cuda.is_initialized()
        if report and uses_cuda and not self._has_used_nsys:
            self._has_used_nsys = True
            return Nsight(torch.cuda, report)
        if self._is_taken or torch.autograd._profiler_enabled():
            raise Unavailable("the script is running a profiler of its own")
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
