"""Runs NVRx's `GPUHealthCheck`, which asks the driver whether a GPU needs a reset or its node a reboot."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor.preflight.verdicts import NvrxFindings

_PACKAGE = "nvidia_resiliency_ext"
# NVRx fails a GPU on any NVML error. These errors only mean that it can't be queried from here, as under MIG.
_CANNOT_QUERY = re.compile(r"NVML Error: (Not Supported|Insufficient Permissions|Function Not Found)")


def main() -> None:
    result, *bus_ids = sys.argv[1:]
    Path(result).write_bytes(encode(_check(bus_ids)))


def _check(bus_ids: Sequence[str]) -> NvrxFindings:
    if importlib.util.find_spec(_PACKAGE) is None:
        return NvrxFindings()
    log = io.StringIO()  # NVRx gives its reasons only in its log
    try:
        with contextlib.redirect_stderr(log):
            check = importlib.import_module(f"{_PACKAGE}.shared_utils.health_check").GPUHealthCheck()
            # In both cases it would pass every GPU without having queried it.
            if not check.enabled:
                return NvrxFindings(skipped=_last_line(log) or "it is disabled")
            if not hasattr(check.pynvml, "NVML_FI_DEV_GET_GPU_RECOVERY_ACTION"):
                return NvrxFindings(skipped="pynvml is too old")
            _restrict_to_gpus(check.pynvml, bus_ids)
            log.truncate(log.seek(0))
            if check():
                return NvrxFindings()
    except Exception as error:
        return NvrxFindings(skipped=f"{type(error).__name__}: {error}")
    if _CANNOT_QUERY.search(log.getvalue()):
        return NvrxFindings(skipped=_last_line(log))
    return NvrxFindings(error=log.getvalue().strip() or "it gave no reason")


def _restrict_to_gpus(pynvml: Any, bus_ids: Sequence[str]) -> None:
    """NVML ignores CUDA_VISIBLE_DEVICES, and NVRx 0.4 can't be told which GPUs to check."""
    pynvml.nvmlDeviceGetCount = lambda: len(bus_ids)
    pynvml.nvmlDeviceGetHandleByIndex = lambda index: pynvml.nvmlDeviceGetHandleByPciBusId(bus_ids[index].encode())


def _last_line(log: io.StringIO) -> str:
    return log.getvalue().strip().rpartition("\n")[2]
