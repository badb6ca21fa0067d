"""What several parts of rtj need to know of this process's CUDA. Nothing here loads the driver or makes a context."""

from __future__ import annotations

import ctypes
import os
from typing import Any

LIBRARY = "libcuda.so.1"
_RELAXED_CAPTURE_MODE = 2


def loaded_driver() -> ctypes.CDLL | None:
    """The driver's C API, whose calls release the GIL. There is none on CPUs or under ROCm."""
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
    """The GPU with most of this rank's memory. The current one is GPU 0 in a script that never calls `set_device`."""
    cuda = torch.cuda
    if not cuda.is_initialized():
        return None
    used = max(range(cuda.device_count()), key=cuda.memory_allocated)
    return used if cuda.memory_allocated(used) else None
