"""Runs a kernel on every visible GPU and checks its result. It writes `CudaFindings` to the file in its arguments.

It calls the driver's C API through ctypes, since importing torch would take seconds.
"""

from __future__ import annotations

import array
import ctypes
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor.preflight import verdicts
from trainer_sidecar.supervisor.preflight.verdicts import CudaFindings, GpuFindings

_WORDS = 256 * 1024
_PATTERNS = (0x5A5AA5A5, 0xA5A55A5A)  # between them, each bit is both set and cleared
_COMPUTE_MODE_ATTRIBUTE = 20
_EXCLUSIVE_PROCESS = 3
_OUT_OF_MEMORY = 2
_DEVICE_UNAVAILABLE = 46
_NVML_NO_PERMISSION = 4
_THREADS = 256
_INVERT = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry invert(.param .u64 words) {
    .reg .b32 %r<5>;
    .reg .b64 %a<3>;
    ld.param.u64 %a0, [words];
    mov.u32 %r0, %ctaid.x;
    mov.u32 %r1, %ntid.x;
    mov.u32 %r2, %tid.x;
    mad.lo.u32 %r3, %r0, %r1, %r2;
    mul.wide.u32 %a1, %r3, 4;
    add.u64 %a2, %a0, %a1;
    ld.u32 %r4, [%a2];
    not.b32 %r4, %r4;
    st.u32 [%a2], %r4;
    ret;
}
"""


class _CudaError(Exception):
    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


class _Cuda:
    def __init__(self) -> None:
        self._library = ctypes.CDLL(verdicts.CUDA_LIBRARY)

    def __call__(self, function: str, *arguments: object) -> None:
        if code := self._library[function](*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise _CudaError(f"{function} gave {(name.value or b'an error').decode()} ({code})", code)


def main() -> None:
    result, sharing = sys.argv[1:]
    nvml_gpus, mig = _query_nvml()
    findings = replace(
        _query_cuda(alone=sharing == "alone"), nvml_gpus=nvml_gpus, mig=mig, device_files=_has_device_files()
    )
    Path(result).write_bytes(encode(findings))


def _has_device_files() -> bool:
    return any(re.fullmatch(r"nvidia\d+", name) for name in os.listdir("/dev"))


def _query_nvml() -> tuple[int | None, bool]:
    """Return the number of GPUs that the container may use, or None without NVML, and whether any is in MIG mode."""
    try:
        nvml = ctypes.CDLL(verdicts.NVML_LIBRARY)
    except OSError:
        return None, False
    count = c_uint()
    if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetCount_v2(byref(count)):
        return None, False
    usable, mig = 0, False
    for index in range(count.value):
        handle, mode, pending = c_void_p(), c_uint(), c_uint()
        code = nvml.nvmlDeviceGetHandleByIndex_v2(index, byref(handle))
        usable += code != _NVML_NO_PERMISSION
        if code == 0 and nvml.nvmlDeviceGetMigMode(handle, byref(mode), byref(pending)) == 0:
            mig |= mode.value == 1
    return usable, mig


def _query_cuda(*, alone: bool) -> CudaFindings:
    try:
        cuda = _Cuda()
    except OSError:
        return CudaFindings()
    count = c_int()
    try:
        cuda("cuInit", 0)
        cuda("cuDeviceGetCount", byref(count))
    except _CudaError as error:
        return CudaFindings(error.code, str(error))
    with ThreadPoolExecutor(max(1, count.value)) as threads:
        gpus = threads.map(lambda index: _check_gpu(cuda, index, alone=alone), range(count.value))
        return CudaFindings(init_code=0, gpus=tuple(gpus))


def _check_gpu(cuda: _Cuda, index: int, *, alone: bool) -> GpuFindings:
    device, mode, bus_id = c_int(), c_int(), ctypes.create_string_buffer(32)
    try:
        cuda("cuDeviceGet", byref(device), index)
        cuda("cuDeviceGetPCIBusId", bus_id, len(bus_id), device)
        cuda("cuDeviceGetAttribute", byref(mode), _COMPUTE_MODE_ATTRIBUTE, device)
        if mode.value == _EXCLUSIVE_PROCESS and not alone:
            # A context here would make the fork server's canary fail, or what the command runs before torchrun.
            return GpuFindings(bus_id.value.decode(), skipped="is in exclusive-process mode")
        _write_and_read(cuda, device)
    except _CudaError as error:
        if mode.value == _EXCLUSIVE_PROCESS and error.code == _DEVICE_UNAVAILABLE:
            return GpuFindings(bus_id.value.decode(), skipped="is in exclusive-process mode, and in use")
        if error.code == _OUT_OF_MEMORY:  # as on a GPU that is shared
            return GpuFindings(bus_id.value.decode(), skipped="has no free memory")
        return GpuFindings(bus_id.value.decode(), error=str(error), error_code=error.code)
    return GpuFindings(bus_id.value.decode())


def _write_and_read(cuda: _Cuda, device: c_int) -> None:
    """Nothing is freed here: the context and the memory go with the process, whose exit the supervisor waits for."""
    context, memory, copy = c_void_p(), c_uint64(), (c_uint * _WORDS)()
    size = c_size_t(ctypes.sizeof(copy))
    cuda("cuDevicePrimaryCtxRetain", byref(context), device)
    cuda("cuCtxSetCurrent", context)
    cuda("cuMemAlloc_v2", byref(memory), size)
    invert, arguments = _load_kernel(cuda), (c_void_p * 1)(addressof(memory))
    for pattern in _PATTERNS:
        cuda("cuMemsetD32_v2", memory, c_uint(~pattern if invert else pattern), c_size_t(_WORDS))
        if invert:
            cuda("cuLaunchKernel", invert, _WORDS // _THREADS, 1, 1, _THREADS, 1, 1, 0, None, arguments, None)
        cuda("cuMemcpyDtoH_v2", copy, memory, size)
        if bytes(copy) != array.array("I", [pattern]).tobytes() * _WORDS:
            raise _CudaError("what was read from its memory is not what was written")


def _load_kernel(cuda: _Cuda) -> c_void_p | None:
    module, function = c_void_p(), c_void_p()
    try:
        cuda("cuModuleLoadData", byref(module), _INVERT)
        cuda("cuModuleGetFunction", byref(function), module, b"invert")
    except _CudaError:  # the driver's compiler may be missing. A GPU's error shows again at the next call
        return None
    return function
