"""What the checks' findings mean for the node, and when the checks are due again. Nothing here does I/O.

A check's process hands its findings to the supervisor in a file. UNHEALTHY costs the pod and blames its node, so a
problem that another node would not mend is only UNKNOWN.
"""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainer_sidecar.protocol import pod
from trainer_sidecar.protocol.pod import Health, HealthVerdict


@dataclass(frozen=True)
class GpuFindings:
    bus_id: str = ""
    error: str = ""
    skipped: str = ""  # why the GPU was not tested
    error_code: int = 0


@dataclass(frozen=True)
class CudaFindings:
    init_code: int | None = None  # None without a libcuda
    init_error: str = ""
    gpus: tuple[GpuFindings, ...] = ()
    nvml_gpus: int | None = None  # the GPUs that the container may use, lost ones included; None without NVML
    mig: bool = False
    device_files: bool = False


@dataclass(frozen=True)
class NvrxFindings:
    error: str = ""
    skipped: str = ""  # why there is no answer although NVRx is installed


CUDA_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

PASSED = Health(HealthVerdict.HEALTHY)
NO_DRIVER = Health(HealthVerdict.UNKNOWN, "no NVIDIA driver, and so no NVML")

_MAX_MESSAGE = 1000
_MAX_REASON = 200
_WRONG_LIBCUDA = (34, 35, 803, 804)  # a stub, or a copy that does not fit the kernel's driver
_SYSTEM_NOT_READY = 802  # as on a new NVSwitch node, until its fabric is up


def ends_by_fault(run: pod.AttemptReport, stop_signal: str) -> bool:
    """Return whether an attempt that is ended in this state calls for the GPUs to be checked again."""
    orderly = (128 + signal.SIGTERM, 128 + signal.Signals[stop_signal]) if run.stopping else ()
    if any(failure.exit_code not in orderly for failure in run.failures):
        return True
    return run.alive > 0


def unhealthy(what: str, output: str = "") -> Health:
    what, output = what[:_MAX_REASON], output.strip()
    room = _MAX_MESSAGE - len(what) - 2
    return Health(HealthVerdict.UNHEALTHY, f"{what}: {output[-room:]}" if output else what)


def unknown(reason: str) -> Health:
    return Health(HealthVerdict.UNKNOWN, reason[:_MAX_REASON])


def combined(parts: Sequence[Health]) -> Health:
    if failed := [part for part in parts if part.verdict is HealthVerdict.UNHEALTHY]:
        return failed[0]
    unknowns = [part.message for part in parts if part.verdict is HealthVerdict.UNKNOWN]
    return Health(HealthVerdict.UNKNOWN, "; ".join(unknowns)) if unknowns else PASSED


def nvrx_health(findings: NvrxFindings) -> Health:
    if findings.error:
        return unhealthy("NVRx's GPUHealthCheck failed", findings.error)
    return unknown(f"NVRx's GPUHealthCheck could not run: {findings.skipped}") if findings.skipped else PASSED


def cuda_health(findings: CudaFindings, env: Mapping[str, str], seen_before: int) -> Health:
    """`seen_before` is the number of GPUs that the pod's last check found."""
    if problems := _cuda_problems(findings, env, seen_before):
        # A container can lose its devices while the node is well, as on `systemctl daemon-reload`.
        has_only_lost = len(findings.gpus) < seen_before and not any(gpu.error for gpu in findings.gpus)
        health = unhealthy("The CUDA check failed", "; ".join(problems))
        return replace(health, may_be_transient=has_only_lost or is_not_ready(findings))
    unknowns = [f"GPU {index} {gpu.skipped}" for index, gpu in enumerate(findings.gpus) if gpu.skipped][:1]
    if findings.init_code is None:
        unknowns.append("no libcuda")
    elif not findings.gpus:
        unknowns.append(f"no GPU is visible ({findings.init_error})" if findings.init_error else "no GPU is visible")
    if findings.nvml_gpus is None:
        unknowns.append("no NVML")
    return unknown("; ".join(unknowns)) if unknowns else PASSED


def is_not_ready(findings: CudaFindings) -> bool:
    """Return whether CUDA's only error is that the system is not ready yet."""
    return {findings.init_code, *(gpu.error_code for gpu in findings.gpus if gpu.error)} - {0} == {_SYSTEM_NOT_READY}


def _cuda_problems(findings: CudaFindings, env: Mapping[str, str], seen_before: int) -> list[str]:
    problems = [f"GPU {index} ({gpu.bus_id}): {gpu.error}" for index, gpu in enumerate(findings.gpus) if gpu.error]
    expected = max(seen_before, _gpus_given(findings, env))
    if len(findings.gpus) < expected:
        problems.append(f"CUDA finds {len(findings.gpus)} of the pod's {expected} GPU(s)")
        problems += [findings.init_error] if findings.init_error else []
    return problems


def _gpus_given(findings: CudaFindings, env: Mapping[str, str]) -> int:
    """Return how many GPUs CUDA must find at least, according to NVML, the device files and the variables."""
    if findings.init_code is None or findings.init_code in _WRONG_LIBCUDA:
        return 0
    named = set(env.get("NVIDIA_VISIBLE_DEVICES", "").split(","))
    if findings.mig or any(name.startswith("MIG-") for name in named):
        given = int(any(name.startswith("MIG-") for name in named))  # CUDA may show just one of several instances
    else:
        listed = int(findings.device_files) if findings.nvml_gpus is None else findings.nvml_gpus
        given = max(listed, sum(name.startswith("GPU-") for name in named))
    if (chosen := env.get("CUDA_VISIBLE_DEVICES")) is None:
        return given
    # Any other choice may name GPUs that never were there, which CUDA takes as hiding all that follow.
    return min(given, 1) if chosen.split(",")[0] == "0" else 0
