"""Times GPU kernels with NVIDIA's resiliency extension (NVRx), if the image has it.

`KernelSampler` profiles a few steps with NVRx's CUPTI extension. CUPTI serves one user in a process, and the extension
allows one instance, so the sampler releases both for good once the script starts a profiler or its own NVRx.
`NvrxReportForwarder` then passes on what the script's NVRx measures.
"""

from __future__ import annotations

import atexit
import contextlib
import hashlib
import importlib
import importlib.util
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from trainer_sidecar.protocol.timings import MAX_KERNELS, MAX_SECTION_CHARACTERS, MAX_SECTIONS, Kernel
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import NVRX_PACKAGES, Function, Purpose
from trainer_sidecar.telemetry.sections import NVRX_PREFIX, SectionTimer
from trainer_sidecar.telemetry.timeline import Clock, DeviceClock, Timeline, TimingPublisher, print_warning

_EXTENSION = "nvrx_cupti_module"
_EVERY_STEPS = 25
_LEAST_SECONDS_APART = 2.0  # reading the results takes milliseconds
_SET_BY_OTHER_PROFILERS = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "KINETO_USE_DAEMON")

_Summaries = Mapping[str, Mapping[Any, float]]  # NVRx's statistics, by section or kernel


class KernelSampler:
    """Profiles one step in `_EVERY_STEPS`, and reads the result at a later step, when the GPU has finished it."""

    def __init__(self, torch: Any, now: Callable[[], float] = time.monotonic) -> None:
        self._torch = torch
        self._now = now
        self._pid = os.getpid()
        self._manager: Any = None
        self._clock: DeviceClock | None = None
        self._is_disabled = self._is_opening = self._is_profiling = False
        self._pending: tuple[Any, bool] | None = None  # a stamp behind the step's kernels, and whether they count
        self._due_at = 0.0

    def install(self, timer: SectionTimer) -> None:
        patches.call_before(Purpose.CUPTI_USER, self.release_cupti)
        timer.sample_kernels = self.end_step

    def end_step(self, number: int, finished: Timeline | None, clock: Clock, publisher: TimingPublisher) -> bool:
        """Start, stop or read a profile, and return whether the next step is profiled."""
        if self._is_disabled or not isinstance(clock, DeviceClock):
            return False
        try:
            if self._is_profiling:
                self._is_profiling = False
                self._manager.stop_profiling()
                self._pending = clock.stamp(), finished is not None and not finished.is_disturbed
            elif self._pending:
                self._publish_if_ready(number, clock, publisher)
            elif number % _EVERY_STEPS == 0 and self._now() >= self._due_at and (self._manager or self._open(clock)):
                self._due_at = self._now() + _LEAST_SECONDS_APART
                self._manager.start_profiling()
                self._is_profiling = True
        except Exception as error:
            self._is_disabled = True
            print_warning(f"this rank's kernels are not timed: {error!r}")
        return self._is_profiling

    def release_cupti(self) -> None:
        """Stop sampling for good, because another user of CUPTI is about to start."""
        if self._is_opening:  # the other user is this sampler's own manager
            return
        self._is_disabled = True
        if self._manager and self._clock and os.getpid() == self._pid:
            manager, self._manager = self._manager, None
            with contextlib.suppress(Exception):
                if self._is_profiling:
                    manager.stop_profiling()
                # CUPTI can be shut down only on an idle device. This is the one time that timing waits for the GPU.
                self._torch.cuda.synchronize(self._clock.device)
                manager.reset_results()
            with contextlib.suppress(Exception):
                manager.shutdown()

    def _publish_if_ready(self, number: int, clock: DeviceClock, publisher: TimingPublisher) -> None:
        assert self._pending
        stamp, counts = self._pending
        if clock.durations([stamp]) is None:
            return
        self._pending = None
        clock.release([stamp])
        results = self._manager.get_results() if counts else {}
        self._manager.reset_results()
        if kernels := _heaviest(((name, each.median, each.avg * each.num_calls) for name, each in results.items()), 1):
            publisher.update_metadata(kernels=kernels, kernels_step=number + 1)

    def _open(self, clock: DeviceClock) -> bool:
        self._is_disabled = True
        if any(name in os.environ for name in _SET_BY_OTHER_PROFILERS) or (cupti := _import_cupti()) is None:
            return False
        self._is_opening = True
        try:
            self._manager = cupti.CuptiManager()
        finally:
            self._is_opening = False
        self._clock, self._pid = clock, os.getpid()
        atexit.register(self._leak_manager)
        self._manager.initialize()
        self._is_disabled = False
        return True

    def _leak_manager(self) -> None:
        """CUPTI may call into the extension until the process is gone, and shutting it down could hang on a peer."""
        if self._manager:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._manager))


def _import_cupti() -> ModuleType | None:
    """Raises `ImportError` if NVRx's extension is there but can't load, as with the libcupti of another CUDA."""
    if not sys.modules.get(_EXTENSION) and importlib.util.find_spec(_EXTENSION) is None:
        return None
    importlib.import_module(_EXTENSION)
    for package in NVRX_PACKAGES:
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"{package}.cupti")
    return None


class NvrxReportForwarder:
    """Publishes the input of NVRx's `ReportGenerator`, which its `Detector` and its Lightning callback both use."""

    def __init__(self, timer: SectionTimer) -> None:
        self._timer = timer
        self._reported_at_step = 0

    def install(self) -> None:
        patches.install(Purpose.NVRX_REPORT, self._wrap)

    def _wrap(self, original: Function) -> Function:
        def generate_report(generator: Any, *arguments: Any, **options: Any) -> Any:
            is_waiting = self._timer.begin_wait()  # rank 0 gathers the report, which is no slowness of its own
            try:
                with contextlib.suppress(Exception):
                    self._publish(*arguments, **options)
                return original(generator, *arguments, **options)
            finally:
                if is_waiting:
                    self._timer.end_wait()

        return generate_report

    def _publish(self, section_summaries: _Summaries, kernel_summaries: _Summaries) -> None:
        finished = self._timer.finished_steps
        steps, self._reported_at_step = max(1, finished - self._reported_at_step), finished
        medians = {_section_name(name): _median_and_total(each)[0] / 1e3 for name, each in section_summaries.items()}
        sections = sorted((name, round(seconds, 7)) for name, seconds in medians.items() if 0 <= seconds < 1e9)
        changes: dict[str, Any] = {"forwarded": dict(sections[:MAX_SECTIONS]), "forwarded_step": finished + 1}
        if kernels := _heaviest(((name, *_median_and_total(each)) for name, each in kernel_summaries.items()), steps):
            changes |= {"kernels": kernels, "kernels_step": finished + 1}
        self._timer.publisher.update_metadata(**changes)


def _heaviest(kernels: Iterable[tuple[str, float, float]], steps: int) -> tuple[Kernel, ...]:
    """Return the kernels that took longest, given each one's name, median and total in microseconds.

    NCCL's kernels are left out, since they run for as long as they wait for other ranks.
    """
    valid = [each for each in kernels if "nccl" not in each[0].lower() and all(0 < us < 1e15 for us in each[1:])]
    return tuple(
        Kernel(_digest(name), round(median / 1e6, 9), round(total / 1e6 / steps, 9))
        for name, median, total in sorted(valid, key=lambda each: -each[2])[:MAX_KERNELS]
    )


def _median_and_total(summary: Mapping[Any, float]) -> tuple[float, float]:
    named = {statistic.name: float(value) for statistic, value in summary.items()}
    median = named.get("MED", math.nan)
    return median, named.get("AVG", median) * named.get("NUM", 1.0)


def _section_name(nvrx_name: str) -> str:
    """Keep the end of a long name: NVRx names an unnamed section after its file and line."""
    printable = "".join(each if each.isprintable() else " " for each in str(nvrx_name))
    return NVRX_PREFIX + printable[len(NVRX_PREFIX) - MAX_SECTION_CHARACTERS :]


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]
