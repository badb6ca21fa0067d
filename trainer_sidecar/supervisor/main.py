"""The supervisor's entry point. Its arguments are the user's command.

`start.sh` calls `main`, and so does the command that the operator gives an injected pod without a shell. The operator
also creates pods with the images of earlier releases, so neither this module nor `main` can be renamed.
"""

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
    supervise = _supervise_injected_pod if constants.INJECTED_ENV in os.environ else _supervise_job_pod
    sys.exit(asyncio.run(supervise(command, layout)))


async def _supervise_job_pod(command: list[str], layout: VolumeLayout) -> int:
    from trainer_sidecar.supervisor.supervisor import Supervisor

    layout.runtime.mkdir(exist_ok=True)
    env = dict(os.environ)
    if "TMPDIR" not in env and not os.access("/tmp", os.W_OK):  # a read-only root; torch needs a folder for its caches
        (layout.runtime / "tmp").mkdir(exist_ok=True)
        env["TMPDIR"] = str(layout.runtime / "tmp")
    return await Supervisor(command, env, layout).run()


async def _supervise_injected_pod(command: list[str], layout: VolumeLayout) -> int:
    try:
        from trainer_sidecar.supervisor.injected import InjectedSupervisor

        layout.runtime.mkdir(exist_ok=True)
        supervisor = InjectedSupervisor(layout)
    except Exception as error:  # rtj must not break a pod that belongs to another controller
        log(f"the command runs unwatched: {error!r}")
        _exec_unwatched(command)
    return await supervisor.run(command, dict(os.environ))


def _exec_unwatched(command: list[str]) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvp(command[0], command)
