"""What the checks' processes hand back to the supervisor, in a file."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    bus_id: str = ""
    error: str = ""
    skipped: str = ""  # why it was not tried
    error_code: int = 0


@dataclass(frozen=True)
class CudaFindings:
    init_code: int | None = None  # None without a libcuda
    init_error: str = ""
    gpus: tuple[Gpu, ...] = ()
    nvml_gpus: int | None = None  # those that the container may use, lost ones included; None without NVML
    mig: bool = False
    device_files: bool = False


@dataclass(frozen=True)
class NvrxFindings:
    error: str = ""
    skipped: str = ""  # why it is installed and yet has no answer
