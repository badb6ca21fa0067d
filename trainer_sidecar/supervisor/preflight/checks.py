"""The checks. Those that use a GPU run one after another, so that none finds it taken."""

from __future__ import annotations

import asyncio
import os
import shlex
import sys
from collections.abc import Awaitable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from trainer_sidecar.protocol.health import Health, Preflight, Verdict
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, ProtocolError, decode
from trainer_sidecar.reading import read_at_most
from trainer_sidecar.supervisor.children import Children
from trainer_sidecar.supervisor.layout import Layout
from trainer_sidecar.supervisor.output import log
from trainer_sidecar.supervisor.preflight import driver, verdicts
from trainer_sidecar.supervisor.preflight.findings import CudaFindings, NvrxFindings
from trainer_sidecar.supervisor.preflight.processes import Ending, run_check

Findings = TypeVar("Findings")

_BOOTSTRAP = "import sys; sys.path.insert(0, sys.argv.pop(1)); from {package}.{module} import main; main()"
_CANNOT_RUN = (126, 127)  # as in a shell
_RETRY_SECONDS = 1.0


class Checks:
    def __init__(self, children: Children, env: Mapping[str, str], layout: Layout) -> None:
        self._children = children
        self._env = env
        self._layout = layout
        self._has_driver = driver.may_be_present(env)
        self._bus_ids: list[str] = []  # of the GPUs that the last check found
        self._is_not_ready = False  # by CUDA's word, in the last check
        self._passed_command: tuple[str, ...] = ()

    def has_work(self, settings: Preflight) -> bool:
        return self._has_driver or bool(settings.command)

    async def run(self, settings: Preflight, *, alone: bool) -> Health:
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
        if settings.command and health.verdict is not Verdict.UNHEALTHY:
            ending = await run_check(self._children, settings.command, self._env, os.getcwd(), deadline)
            name = f"The preflight command `{shlex.join(settings.command):.100}`"
            # No other node would mend that, unless it has run here before.
            if ending.exit_code in _CANNOT_RUN and settings.command != self._passed_command:
                health = verdicts.unhealthy(f"{name} can't be run (exit code {ending.exit_code})", ending.output)
                return replace(health, verdict=Verdict.MISCONFIGURED)
            if ending.exit_code != 0:
                return _failed(name, ending)
            self._passed_command = settings.command
        return health

    async def _check_gpus(self, deadline: float, *, alone: bool) -> Health:
        """NVRx takes seconds to import and makes no context. So once the GPUs are known, it runs beside the probe."""
        early = asyncio.create_task(self._check_with_nvrx(self._bus_ids, deadline)) if self._bus_ids else None
        try:
            return await self._probe_gpus(deadline, early, alone=alone)
        finally:
            if early:
                early.cancel()

    async def _probe_gpus(self, deadline: float, nvrx: Awaitable[Health] | None, *, alone: bool) -> Health:
        sharing = "alone" if alone else "shared"
        ending, cuda = await self._ask("cuda_probe", ["-I", "-S"], [sharing], CudaFindings, deadline)
        self._is_not_ready = cuda is not None and verdicts.is_not_ready(cuda)
        if ending.exit_code is None or ending.exit_code > 128:
            return _failed("The CUDA probe", ending)
        if cuda is None:  # as with a Python that was built without ctypes
            return _could_not_run("the CUDA probe", ending)
        health = verdicts.of_cuda(cuda, self._env, len(self._bus_ids))
        if self._is_not_ready:
            return health
        self._bus_ids = [gpu.bus_id for gpu in cuda.gpus]
        if health.verdict is Verdict.UNHEALTHY or not cuda.gpus or cuda.nvml_gpus is None:
            return health
        return verdicts.overall([health, await (nvrx or self._check_with_nvrx(self._bus_ids, deadline))])

    async def _check_with_nvrx(self, bus_ids: Sequence[str], deadline: float) -> Health:
        ending, nvrx = await self._ask("nvrx_check", [], bus_ids, NvrxFindings, deadline)
        if ending.exit_code is None:
            return _failed("NVRx's GPUHealthCheck", ending)
        return verdicts.of_nvrx(nvrx) if nvrx else _could_not_run("NVRx's GPUHealthCheck", ending)

    async def _ask(
        self, module: str, options: Sequence[str], arguments: Sequence[str], kind: type[Findings], deadline: float
    ) -> tuple[Ending, Findings | None]:
        result = self._layout.runtime / f"{module}.json"
        result.unlink(missing_ok=True)
        code = _BOOTSTRAP.format(package=__package__, module=module)
        argv = [sys.executable, *options, "-c", code, str(self._layout.library), str(result), *arguments]
        ending = await run_check(self._children, argv, self._env, "/", deadline)  # away from the user's modules
        try:
            return ending, decode(read_at_most(result, MAX_MESSAGE_BYTES), kind)
        except (OSError, ProtocolError):
            return ending, None


def _failed(check: str, ending: Ending) -> Health:
    how = "timed out" if ending.exit_code is None else f"exited with code {ending.exit_code}"
    return verdicts.unhealthy(f"{check} {how}", ending.output)


def _could_not_run(check: str, ending: Ending) -> Health:
    return verdicts.unknown(f"{check} could not run: it exited with code {ending.exit_code}")
