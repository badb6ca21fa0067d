"""Runs one check's process, to its end or to the deadline."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainer_sidecar.supervisor.children import Children
from trainer_sidecar.supervisor.output import Tee


@dataclass(frozen=True)
class Ending:
    exit_code: int | None  # None at the deadline
    output: str


async def run_check(
    children: Children, argv: Sequence[str], env: Mapping[str, str], cwd: str, deadline: float
) -> Ending:
    """At the deadline it does not wait for the process to die: one that is stuck in a driver never may."""
    loop = asyncio.get_running_loop()
    exited: asyncio.Future[int] = loop.create_future()
    output = Tee(2)
    try:
        pid = children.spawn(argv, env, cwd, exited.set_result, stdout=output.inlet, stderr=output.inlet)
    finally:
        output.close_inlet()
    try:
        await asyncio.wait([exited], timeout=deadline - loop.time())
    finally:
        if pid:  # also after an exit: what it left behind could hold a GPU
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(pid, signal.SIGKILL)
    return Ending(exited.result() if exited.done() else None, output.tail())
