"""This process's CUDA state, and the marks that show how far its GPU has got. Nothing here loads the driver.

A host spins while it waits for its GPU, so it can't tell a stuck GPU from a busy one. `GpuMarks` therefore queues small
writes to a page of shared memory in the training stream: one after each step or replay of a graph, one at either end of
each wait for another rank, and one at each sample during a stall. The GPU makes them in order with its kernels, inside
a graph too. The supervisor reads the page, which takes no GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import threading
import time
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_uint64, c_void_p
from typing import Any

from trainer_sidecar.protocol.telemetry_file import GPU_PAGE_NAME, GpuPosition

LIBRARY = "libcuda.so.1"
_RELAXED_CAPTURE_MODE = 2
_PORTABLE_AND_MAPPED = 3
_CLOSE_ON_EXEC = 1
_MARKS_PER_SECOND = 300  # each takes about 10 µs. Above this rate no wait is marked, and only some steps
_FAST_STEPS_PER_MARK = 8
_WINDOW_SECONDS = 5.0
_STEPS_QUEUED, _STEPS_DONE, _CHECKS_QUEUED, _CHECKS_DONE, _IS_IN_WAIT = range(len(GpuPosition._fields))


def loaded_driver() -> ctypes.CDLL | None:
    """Return the driver's C API, whose calls release the GIL, if it is loaded. It never is on CPUs or under ROCm."""
    try:
        return ctypes.CDLL(LIBRARY, os.RTLD_NOLOAD)
    except OSError:
        return None


def is_initialized() -> bool:
    """Whether any code has called `cuInit`. torch knows only of its own calls."""
    driver = loaded_driver()
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def allow_calls_during_captures() -> None:
    """Call this from a background thread. Otherwise its CUDA calls break a graph that another thread is capturing."""
    if driver := loaded_driver():
        driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED_CAPTURE_MODE)))


def gpu_in_use(torch: Any) -> int | None:
    """Return the GPU with most of this rank's memory. `current_device` is 0 if the script never calls `set_device`."""
    cuda = torch.cuda
    if not cuda.is_initialized():
        return None
    used = max(range(cuda.device_count()), key=cuda.memory_allocated)
    return used if cuda.memory_allocated(used) else None


class _RateLimit:
    """Allows all calls or none, by whether the last window had more than `_MARKS_PER_SECOND`."""

    def __init__(self) -> None:
        self._count, self._since, self._is_within = 0, time.monotonic(), True

    def allows(self) -> bool:
        self._count += 1
        if (seconds := time.monotonic() - self._since) >= _WINDOW_SECONDS:
            self._is_within = self._count <= _MARKS_PER_SECOND * seconds
            self._count, self._since = 0, self._since + seconds
        return self._is_within


class GpuMarks:
    """Queues the writes that make up a `GpuPosition`.

    The constructor raises `OSError` if the driver can't do this. Don't call it while a graph is captured.
    """

    def __init__(self, torch: Any, driver: Any, gpu: int) -> None:
        self._cuda, self._driver, self._gpu = torch.cuda, driver, gpu
        self._context, self._address, self._stream = c_void_p(), c_uint64(), c_void_p()
        self._lock = threading.Lock()  # keeps the sampler's write out of a capture
        self._is_capturing = self._is_in_wait = False
        self._steps, self._waits = _RateLimit(), _RateLimit()
        self._step_count = 0
        self.fd = ctypes.CDLL(None).memfd_create(GPU_PAGE_NAME.encode(), _CLOSE_ON_EXEC)  # conda's `os` lacks it
        os.ftruncate(self.fd, mmap.PAGESIZE)
        self._words = (c_uint32 * len(GpuPosition._fields)).from_buffer(mmap.mmap(self.fd, mmap.PAGESIZE))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._words))  # the GPU may write to it until the process is gone
        _raise_on_error(driver.cuDevicePrimaryCtxRetain(byref(self._context), gpu))
        with self._in_context():
            _raise_on_error(
                driver.cuMemHostRegister_v2(self._words, ctypes.c_size_t(mmap.PAGESIZE), _PORTABLE_AND_MAPPED)
            )
            _raise_on_error(driver.cuMemHostGetDevicePointer_v2(byref(self._address), self._words, 0))
            _raise_on_error(self._queue(_IS_IN_WAIT, 0))

    def after_step(self) -> None:
        """Mark the end of a step. The host may be many steps ahead, so the GPU must show each one."""
        self._step_count += 1
        if self._steps.allows() or self._is_capturing or self._step_count % _FAST_STEPS_PER_MARK == 0:
            self._is_capturing = self._is_capturing and self._cuda.is_current_stream_capturing()
            if not self._is_capturing:
                self._use_current_stream()
                self._queue_next(_STEPS_QUEUED, _STEPS_DONE)

    def before_capture(self) -> None:
        with self._lock:
            self._is_capturing = True
            self._use_current_stream()

    def set_waiting(self, is_waiting: bool) -> None:
        if self._waits.allows() if is_waiting else self._is_in_wait:
            self._is_in_wait = is_waiting
            self._queue(_IS_IN_WAIT, is_waiting)

    def check(self) -> None:
        """Queue a mark, unless one is outstanding. The sampler calls this, and blocks while the queue is full."""
        with self._lock:
            if not (self._is_capturing or GpuPosition(*self._words).is_behind):
                self._queue_next(_CHECKS_QUEUED, _CHECKS_DONE)

    def _use_current_stream(self) -> None:
        self._stream = c_void_p(self._cuda.current_stream(self._gpu).cuda_stream)

    def _queue_next(self, queued: int, done: int) -> None:
        before = self._words[queued]
        self._words[queued] = before + 1  # first, since the call may never return
        with self._in_context():
            if self._queue(done, self._words[queued]):
                self._words[queued] = before

    def _queue(self, word: int, value: int) -> int:
        address = c_uint64(self._address.value + word * ctypes.sizeof(c_uint32))
        return int(self._driver.cuStreamWriteValue32_v2(self._stream, address, c_uint32(value), 0))

    @contextlib.contextmanager
    def _in_context(self) -> Iterator[None]:
        self._driver.cuCtxPushCurrent_v2(self._context)
        try:
            yield
        finally:
            self._driver.cuCtxPopCurrent_v2(byref(c_void_p()))


def _raise_on_error(code: int) -> None:
    if code:
        raise OSError(f"CUDA's driver gave error {code}")
