"""A command that is itself the rank, as `python train.py` is."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredPodState
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import parse_python
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.worker_group import WorkerGroup

_NESTED = (
    "The command runs once per rank, and has called torchrun, which would start all the ranks again in each. "
    "Leave out spec.launcher.kind, or name torchrun in the command itself."
)


class ScriptLauncher:
    shell_port = 0
    call = None

    def __init__(
        self, context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], nproc: int, is_certain: bool
    ) -> None:
        """`is_certain` says that the job asks for the command to run once per rank."""
        is_python, adapt = parse_python(command) is not None, context.adapt

        def add_variables(values: dict[str, str], orders: DesiredPodState) -> dict[str, str]:
            added = {constants.SCRIPT_ENV: "1"}
            if not is_python:  # it may hide a call of torchrun
                added[constants.HANDOFF_ENV] = "1"
            if not is_certain:
                added[constants.PLACE_ENV] = f"{values['RANK']} {values['WORLD_SIZE']} {nproc}"
            return adapt(values, orders) | added

        context, python = replace(context, adapt=add_variables), command[0] if is_python else sys.executable
        call = messages.Handoff(tuple(command), dict(env), os.getcwd(), nproc, role="default", python=python)
        self._run: WorkerGroup | None = None
        self.program: WorkerSpawner | None = WorkerSpawner(context, call)
        self.reaches_torchrun = self.done = False
        self.failure: tuple[int, str] | None = None

    @property
    def ready_stage(self) -> int | None:
        return 1 if self.program and self.program.ready else None

    @property
    def delays_exit(self) -> bool:
        return False

    def follow(self, orders: DesiredPodState) -> None:
        if orders.stages_done and self.program:
            self.program.close()
            self.program, self.done = None, True

    def start(self, run: WorkerGroup, orders: DesiredPodState) -> None:
        if self.program and self.program.ready:
            self._run, run.may_yield_port = run, orders.node_rank == 0 and not orders.own_store
            self.program.start(run, orders)

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None:
        if self._run:
            self._run.fail_job("NestedLauncher", _NESTED)
        channel.close()
