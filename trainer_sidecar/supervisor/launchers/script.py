"""The launcher for a command that is itself the rank, such as `python train.py`. It runs once for each rank."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredPodState
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import parse_python
from trainer_sidecar.supervisor.processes import PodExit
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner

_NESTED = (
    "The command runs once per rank, and has called torchrun, which would start all the ranks again in each. "
    "Leave out spec.launcher.kind, or name torchrun in the command itself."
)


class ScriptLauncher:
    reaches_torchrun = False
    delays_exit = False
    shell_port = 0
    call = None
    failure: PodExit | None = None

    def __init__(
        self, context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], nproc: int, is_certain: bool
    ) -> None:
        """`is_certain` is true if the job's spec says that the command is a rank, and false if rtj has guessed it."""
        is_python, adapt = parse_python(command) is not None, context.adapt_rank_variables

        def add_variables(values: dict[str, str], desired: DesiredPodState) -> dict[str, str]:
            added = {constants.SCRIPT_ENV: "1"}
            if not is_python:  # it may hide a call of torchrun
                added[constants.HANDOFF_ENV] = "1"
            if not is_certain:
                added[constants.ASSUMED_RANK_ENV] = f"{values['RANK']} {values['WORLD_SIZE']} {nproc}"
            return adapt(values, desired) | added

        python = command[0] if is_python else sys.executable
        call = messages.Handoff(tuple(command), dict(env), os.getcwd(), nproc, role="default", python=python)
        self.spawner: WorkerSpawner | None = WorkerSpawner(replace(context, adapt_rank_variables=add_variables), call)
        self.done = False
        self._attempt: Attempt | None = None

    @property
    def ready_stage(self) -> int | None:
        return 1 if self.spawner and self.spawner.is_ready else None

    def apply(self, desired: DesiredPodState) -> None:
        if desired.stages_done and self.spawner:
            self.spawner.close()
            self.spawner, self.done = None, True

    def start(self, attempt: Attempt) -> None:
        if self.spawner and self.spawner.is_ready:
            self._attempt = attempt
            attempt.yield_port_on_conflict()
            self.spawner.start(attempt)

    def on_handoff(self, channel: Channel, call: messages.Handoff) -> None:
        if self._attempt:
            self._attempt.fail_job("NestedLauncher", _NESTED)
        channel.close()
