"""Passes on what a script's own NVRx measures. `Detector` and Lightning's callback both end in `ReportGenerator`.

Times the GPU's kernels in a few steps, with NVRx's CUPTI extension if the image has it.

CUPTI serves one user in a process, and the extension allows one instance. So once the script reaches for either, by
a profiler or by NVRx, we let go for good.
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
from trainer_sidecar.telemetry.import_hooks import after_import
from trainer_sidecar.telemetry.patches import Function, bracket, replace
from trainer_sidecar.telemetry.sections import NVRX_PREFIX, SectionTimer
from trainer_sidecar.telemetry.timeline import Clock, DeviceClock, Timeline, TimingPublisher, print_warning

PACKAGES = ("nvidia_resiliency_ext.attribution.straggler", "nvidia_resiliency_ext.straggler")  # the latter up to 0.4

Summaries = Mapping[str, Mapping[Any, float]]


class NvrxReportForwarder:
    def __init__(self, timer: SectionTimer) -> None:
        self._timer = timer
        self._reported_at_step = 0

    def install(self) -> None:
        for package in PACKAGES:
            after_import(f"{package}.reporting", self._watch)

    def _watch(self, reporting: ModuleType) -> None:
        def wrap(original: Function) -> Function:
            def generate_report(generator: Any, *arguments: Any, **options: Any) -> Any:
                with contextlib.suppress(Exception):
                    self._forward(*arguments, **options)
                return original(generator, *arguments, **options)

            return generate_report

        replace(reporting.ReportGenerator, "generate_report", wrap)
        # Rank 0 gathers the report, which is no slowness of its own.
        bracket(reporting.ReportGenerator, "generate_report", self._timer.begin_wait, self._timer.end_wait)

    def _forward(self, section_summaries: Summaries, kernel_summaries: Summaries) -> None:
        finished = self._timer.finished_steps
        steps, self._reported_at_step = max(1, finished - self._reported_at_step), finished
        medians = {_name_for(name): _figures(summary)[0] / 1e3 for name, summary in section_summaries.items()}
        sections = sorted((name, round(seconds, 7)) for name, seconds in medians.items() if 0 <= seconds < 1e9)
        changes: dict[str, Any] = {"forwarded": dict(sections[:MAX_SECTIONS]), "forwarded_step": finished + 1}
        if kernels := heaviest(((name, *_figures(summary)) for name, summary in kernel_summaries.items()), steps):
            changes |= {"kernels": kernels, "kernels_step": finished + 1}
        self._timer.publisher.update_metadata(**changes)


def heaviest(kernels: Iterable[tuple[str, float, float]], steps: int) -> tuple[Kernel, ...]:
    """Take each kernel's name, median and total, in NVRx's microseconds. NCCL's kernels last as long as they wait."""
    sound = [each for each in kernels if "nccl" not in each[0].lower() and all(0 < us < 1e15 for us in each[1:])]
    return tuple(
        Kernel(_digest(name), round(median / 1e6, 9), round(total / 1e6 / steps, 9))
        for name, median, total in sorted(sound, key=lambda each: -each[2])[:MAX_KERNELS]
    )


def _figures(summary: Mapping[Any, float]) -> tuple[float, float]:
    """Return the median and the total."""
    named = {statistic.name: float(value) for statistic, value in summary.items()}
    median = named.get("MED", math.nan)
    return median, named.get("AVG", median) * named.get("NUM", 1.0)


def _name_for(section: str) -> str:
    """A section without a name is called after its file and line, so it is the end that tells."""
    printable = "".join(each if each.isprintable() else " " for each in str(section))
    return NVRX_PREFIX + printable[len(NVRX_PREFIX) - MAX_SECTION_CHARACTERS :]


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:10]


_EXTENSION = "nvrx_cupti_module"
_EVERY_STEPS = 25
_LEAST_SECONDS_APART = 2.0  # reading the results takes milliseconds
_SET_BY_OTHER_PROFILERS = ("CUDA_INJECTION64_PATH", "NSYS_PROFILING_SESSION_ID", "KINETO_USE_DAEMON")


class KernelSampler:
    def __init__(self, torch: Any, now: Callable[[], float] = time.monotonic) -> None:
        self._torch = torch
        self._now = now
        self._pid = os.getpid()
        self._manager: Any = None
        self._clock: DeviceClock | None = None
        self._is_over = self._is_opening = self._is_on = False
        self._unread: tuple[Any, bool] | None = None  # a stamp behind the step's kernels, and whether they count
        self._due_at = 0.0

    def watch_rivals(self) -> None:
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._give_way_to(self._torch.autograd.profiler, name)
        after_import("torch.profiler._cupti_monitor", lambda module: self._give_way_to(module.CuptiMonitor, "__init__"))
        for package in PACKAGES:
            after_import(f"{package}.cupti", lambda module: self._give_way_to(module.CuptiManager, "__init__"))

    def pass_step(self, number: int, finished: Timeline | None, clock: Clock, publisher: TimingPublisher) -> bool:
        """Say whether the next step is profiled."""
        if self._is_over or not isinstance(clock, DeviceClock):
            return False
        try:
            if self._is_on:
                self._is_on = False
                self._manager.stop_profiling()
                self._unread = clock.stamp(), finished is not None and not finished.is_disturbed
            elif self._unread:
                self._read(number, clock, publisher)
            elif number % _EVERY_STEPS == 0 and self._now() >= self._due_at and (self._manager or self._open(clock)):
                self._due_at = self._now() + _LEAST_SECONDS_APART
                self._manager.start_profiling()
                self._is_on = True
        except Exception as error:
            self._is_over = True
            print_warning(f"this rank's kernels are not timed: {error!r}")
        return self._is_on

    def _read(self, number: int, clock: DeviceClock, publisher: TimingPublisher) -> None:
        assert self._unread
        stamp, counts = self._unread
        if clock.gaps([stamp]) is None:
            return
        self._unread = None
        clock.release([stamp])
        results = self._manager.get_results() if counts else {}
        self._manager.reset_results()
        if kernels := heaviest(((name, each.median, each.avg * each.num_calls) for name, each in results.items()), 1):
            publisher.update_metadata(kernels=kernels, kernels_step=number + 1)

    def _open(self, clock: DeviceClock) -> bool:
        self._is_over = True
        if any(name in os.environ for name in _SET_BY_OTHER_PROFILERS) or (cupti := _find_cupti()) is None:
            return False
        self._is_opening = True
        try:
            self._manager = cupti.CuptiManager()
        finally:
            self._is_opening = False
        self._clock, self._pid = clock, os.getpid()
        atexit.register(self._outlive_python)
        self._manager.initialize()
        self._is_over = False
        return True

    def _give_way_to(self, owner: object, name: str) -> None:
        bracket(owner, name, self._let_go, lambda: None)

    def _let_go(self) -> bool:
        if self._is_opening:
            return False
        self._is_over = True
        if self._manager and self._clock and os.getpid() == self._pid:
            manager, self._manager = self._manager, None
            with contextlib.suppress(Exception):
                if self._is_on:
                    manager.stop_profiling()
                # CUPTI can be shut down only on an idle device. This is the one time that rtj waits for it.
                self._torch.cuda.synchronize(self._clock.device)
                manager.reset_results()
            with contextlib.suppress(Exception):
                manager.shutdown()
        return False

    def _outlive_python(self) -> None:
        """CUPTI may call into the extension until the process is gone, and shutting it down could hang on a peer."""
        if self._manager:
            import ctypes

            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._manager))


def _find_cupti() -> ModuleType | None:
    """Raises `ImportError` if NVRx's extension is there and can't load, as with the libcupti of another CUDA."""
    if not sys.modules.get(_EXTENSION) and importlib.util.find_spec(_EXTENSION) is None:
        return None
    importlib.import_module(_EXTENSION)
    for package in PACKAGES:
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"{package}.cupti")
    return None
