"""Signs of NVIDIA's driver that can be seen without loading it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from trainer_sidecar.telemetry import cuda

NVML_LIBRARY = "libnvidia-ml.so.1"
CUDA_LIBRARY = cuda.LIBRARY

_CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


def may_be_present(env: Mapping[str, str]) -> bool:
    """A libcuda is no sign: CUDA images bring stub and compat copies to pods without a GPU."""
    mounted = [os.path.join(folder, NVML_LIBRARY) for folder in env.get("LD_LIBRARY_PATH", "").split(":") if folder]
    return any(map(os.path.exists, (*_CONTROL_DEVICES, *mounted)))


def has_device_files() -> bool:
    return any(re.fullmatch(r"nvidia\d+", name) for name in os.listdir("/dev"))
