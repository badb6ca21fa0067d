"""Times the GPU's kernels in a few steps, with NVRx's CUPTI extension if the image has it.

CUPTI serves one user in a process, and the extension allows one instance. So once the script reaches for either, by
a profiler or by NVRx, we let go for good.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import importlib.util
import os
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from trainer_sidecar.timing.clocks import Clock, DeviceClock
from trainer_sidecar.timing.imports import after_import
from trainer_sidecar.timing.ledger import Ledger, complain
from trainer_sidecar.timing.nvrx import PACKAGES, heaviest
from trainer_sidecar.timing.patching import bracket
from trainer_sidecar.timing.timeline import Timeline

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

    def pass_step(self, number: int, finished: Timeline | None, clock: Clock, ledger: Ledger) -> bool:
        """Say whether the next step is profiled."""
        if self._is_over or not isinstance(clock, DeviceClock):
            return False
        try:
            if self._is_on:
                self._is_on = False
                self._manager.stop_profiling()
                self._unread = clock.stamp(), finished is not None and not finished.is_disturbed
            elif self._unread:
                self._read(number, clock, ledger)
            elif number % _EVERY_STEPS == 0 and self._now() >= self._due_at and (self._manager or self._open(clock)):
                self._due_at = self._now() + _LEAST_SECONDS_APART
                self._manager.start_profiling()
                self._is_on = True
        except Exception as error:
            self._is_over = True
            complain(f"this rank's kernels are not timed: {error!r}")
        return self._is_on

    def _read(self, number: int, clock: DeviceClock, ledger: Ledger) -> None:
        assert self._unread
        stamp, counts = self._unread
        if clock.gaps([stamp]) is None:
            return
        self._unread = None
        clock.release([stamp])
        results = self._manager.get_results() if counts else {}
        self._manager.reset_results()
        if kernels := heaviest(((name, each.median, each.avg * each.num_calls) for name, each in results.items()), 1):
            ledger.amend(kernels=kernels, kernels_step=number + 1)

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
