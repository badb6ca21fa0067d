"""The supervisor's entry point, called by `start.sh` with the user's command as its arguments."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from trainer_sidecar.protocol import constants
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.output import log


def main() -> None:
    command, layout = sys.argv[1:], VolumeLayout(library=Path(__file__).parents[2])
    sys.exit(asyncio.run((_accompany if constants.INJECTED_ENV in os.environ else _supervise)(command, layout)))


async def _supervise(command: list[str], layout: VolumeLayout) -> int:
    from trainer_sidecar.supervisor.supervisor import Supervisor

    layout.runtime.mkdir(exist_ok=True)
    env = dict(os.environ)
    if "TMPDIR" not in env and not os.access("/tmp", os.W_OK):  # a read-only root; torch needs a folder for its caches
        (layout.runtime / "tmp").mkdir(exist_ok=True)
        env["TMPDIR"] = str(layout.runtime / "tmp")
    return await Supervisor(command, env, layout).run_to_end()


async def _accompany(command: list[str], layout: VolumeLayout) -> int:
    try:
        from trainer_sidecar.supervisor.injected import InjectedSupervisor

        layout.runtime.mkdir(exist_ok=True)
        companion = InjectedSupervisor(layout)
    except Exception as error:  # the pod is not ours to break
        log(f"the command runs unwatched: {error!r}")
        _become(command)
    return await companion.run_to_end(command, dict(os.environ))


def _become(command: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)
