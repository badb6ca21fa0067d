"""Runs the preflight checks in the background, and keeps ranks from starting until the pod's verdict allows it.

`PreflightGate` holds the verdict and decides when to check. `PreflightChecks` runs the CUDA check, NVRx's health check
and the user's command, each in a process of its own. Those that use a GPU run in turn, so that none finds it busy.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from trainer_sidecar.bounded_read import read_at_most
from trainer_sidecar.protocol.pod import Health, HealthVerdict, PreflightConfig
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.preflight import verdicts
from trainer_sidecar.supervisor.preflight.verdicts import CudaFindings, NvrxFindings
from trainer_sidecar.supervisor.processes import Children

_CHECKING = Health(HealthVerdict.CHECKING)


class PreflightGate:
    def __init__(self, checks: PreflightChecks, on_change: Callable[[], None]) -> None:
        self.health = _CHECKING
        self._checks = checks
        self._on_change = on_change
        self._running: asyncio.Task[None] | None = None

    @property
    def is_open(self) -> bool:
        return self.health.verdict in (HealthVerdict.HEALTHY, HealthVerdict.UNKNOWN)

    def request_recheck(self) -> None:
        """Close the gate, so that the next `apply` runs the checks again."""
        if self.is_open:
            self.health = _CHECKING

    def apply(self, settings: PreflightConfig, *, alone: bool) -> None:
        """Start the checks if they are due, or cancel them if they have been turned off."""
        if self.health.verdict is HealthVerdict.UNHEALTHY:
            return
        if not settings.enabled:
            if self._running:
                self._running.cancel()
            self.health, self._running = Health(), None
        elif self.health == _CHECKING and self._running is None:
            if self._checks.has_work(settings):
                self._running = asyncio.create_task(self._check(settings, alone=alone))
            else:
                self.health = verdicts.NO_DRIVER

    async def _check(self, settings: PreflightConfig, *, alone: bool) -> None:
        try:
            health = await self._checks.run(settings, alone=alone)
        except Exception as error:  # a bug in rtj says nothing about the node, and must not hold up the job
            health = verdicts.unknown(f"the checks could not run: {error!r}")
        log(f"preflight: {health.verdict.value}. {health.message}".strip())
        self.health, self._running = health, None
        self._on_change()


Findings = TypeVar("Findings")

_RUN_MODULE = "import sys; sys.path.insert(0, sys.argv.pop(1)); from {package}.{module} import main; main()"
_CANNOT_RUN = (126, 127)  # as in a shell
_RETRY_SECONDS = 1.0
_CONTROL_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # the second is WSL's


class PreflightChecks:
    def __init__(self, children: Children, env: Mapping[str, str], layout: VolumeLayout) -> None:
        self._children = children
        self._env = env
        self._layout = layout
        self._has_driver = may_have_driver(env)
        self._bus_ids: list[str] = []  # of the GPUs that the last check found
        self._is_not_ready = False  # whether CUDA said so in the last check
        self._passed_command: tuple[str, ...] = ()

    def has_work(self, settings: PreflightConfig) -> bool:
        return self._has_driver or bool(settings.command)

    async def run(self, settings: PreflightConfig, *, alone: bool) -> Health:
        """`alone` says that nothing else in the pod is about to use a GPU."""
        now = asyncio.get_running_loop().time
        deadline = last_retry = now() + settings.timeout_seconds
        health = await self._check_gpus(deadline, alone=alone) if self._has_driver else verdicts.NO_DRIVER
        if self._is_not_ready:
            log("preflight: CUDA is not ready yet (error 802), as while a node's NVSwitch fabric comes up")
        while self._is_not_ready and now() < last_retry:
            await asyncio.sleep(_RETRY_SECONDS)
            deadline = now() + settings.timeout_seconds  # the wait takes no time from the checks
            health = await self._check_gpus(deadline, alone=alone)
        if settings.command and health.verdict is not HealthVerdict.UNHEALTHY:
            exited = await run_check(self._children, settings.command, self._env, os.getcwd(), deadline)
            name = f"The preflight command `{shlex.join(settings.command):.100}`"
            # A command that can't be run is the user's mistake and not the node's, unless it has run here before.
            if exited.exit_code in _CANNOT_RUN and settings.command != self._passed_command:
                health = verdicts.unhealthy(f"{name} can't be run (exit code {exited.exit_code})", exited.output)
                return replace(health, verdict=HealthVerdict.MISCONFIGURED)
            if exited.exit_code != 0:
                return _failed(name, exited)
            self._passed_command = settings.command
        return health

    async def _check_gpus(self, deadline: float, *, alone: bool) -> Health:
        """NVRx is slow to import and makes no context, so once the GPUs are known it runs beside the CUDA check."""
        early = asyncio.create_task(self._check_with_nvrx(self._bus_ids, deadline)) if self._bus_ids else None
        try:
            return await self._run_gpu_checks(deadline, early, alone=alone)
        finally:
            if early:
                early.cancel()

    async def _run_gpu_checks(self, deadline: float, nvrx: Awaitable[Health] | None, *, alone: bool) -> Health:
        sharing = "alone" if alone else "shared"
        exited, cuda = await self._run_check_module("cuda_check", ["-I", "-S"], [sharing], CudaFindings, deadline)
        self._is_not_ready = cuda is not None and verdicts.is_not_ready(cuda)
        if exited.exit_code is None or exited.exit_code > 128:
            return _failed("The CUDA check", exited)
        if cuda is None:  # as with a Python that was built without ctypes
            return _could_not_run("the CUDA check", exited)
        health = verdicts.cuda_health(cuda, self._env, len(self._bus_ids))
        if self._is_not_ready:
            return health
        self._bus_ids = [gpu.bus_id for gpu in cuda.gpus]
        if health.verdict is HealthVerdict.UNHEALTHY or not cuda.gpus or cuda.nvml_gpus is None:
            return health
        return verdicts.combined([health, await (nvrx or self._check_with_nvrx(self._bus_ids, deadline))])

    async def _check_with_nvrx(self, bus_ids: Sequence[str], deadline: float) -> Health:
        exited, nvrx = await self._run_check_module("nvrx_check", [], bus_ids, NvrxFindings, deadline)
        if exited.exit_code is None:
            return _failed("NVRx's GPUHealthCheck", exited)
        return verdicts.nvrx_health(nvrx) if nvrx else _could_not_run("NVRx's GPUHealthCheck", exited)

    async def _run_check_module(
        self, module: str, options: Sequence[str], arguments: Sequence[str], kind: type[Findings], deadline: float
    ) -> tuple[CheckExit, Findings | None]:
        result = self._layout.runtime / f"{module}.json"
        result.unlink(missing_ok=True)
        code = _RUN_MODULE.format(package=__package__, module=module)
        argv = [sys.executable, *options, "-c", code, str(self._layout.library), str(result), *arguments]
        exited = await run_check(self._children, argv, self._env, "/", deadline)  # away from the user's modules
        try:
            return exited, decode(read_at_most(result, MAX_MESSAGE_BYTES), kind)
        except (OSError, ProtocolError):
            return exited, None


def may_have_driver(env: Mapping[str, str]) -> bool:
    """Look for NVIDIA's driver without loading it. libcuda is no sign: CUDA images have stub and compat copies."""
    folders = filter(None, env.get("LD_LIBRARY_PATH", "").split(":"))
    mounted = [os.path.join(folder, verdicts.NVML_LIBRARY) for folder in folders]
    return any(map(os.path.exists, (*_CONTROL_DEVICES, *mounted)))


def _failed(check: str, exited: CheckExit) -> Health:
    how = "timed out" if exited.exit_code is None else f"exited with code {exited.exit_code}"
    return verdicts.unhealthy(f"{check} {how}", exited.output)


def _could_not_run(check: str, exited: CheckExit) -> Health:
    return verdicts.unknown(f"{check} could not run: it exited with code {exited.exit_code}")


@dataclass(frozen=True)
class CheckExit:
    exit_code: int | None  # None if it timed out
    output: str


async def run_check(
    children: Children, argv: Sequence[str], env: Mapping[str, str], cwd: str, deadline: float
) -> CheckExit:
    """Run a check to its end. At `deadline`, kill it without waiting: a process stuck in a driver may never die."""
    loop = asyncio.get_running_loop()
    exit_code: asyncio.Future[int] = loop.create_future()
    output = Tee(2)
    try:
        pid = children.spawn(argv, env, cwd, exit_code.set_result, stdout=output.inlet, stderr=output.inlet)
    finally:
        output.close_inlet()
    try:
        await asyncio.wait([exit_code], timeout=deadline - loop.time())
    finally:
        if pid:  # also after an exit: what it left behind could hold a GPU
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
    return CheckExit(exit_code.result() if exit_code.done() else None, output.tail())
