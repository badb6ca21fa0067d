"""A command that is itself the rank, as `python train.py` is."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainer_sidecar.protocol import places
from trainer_sidecar.protocol.pod import Orders
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import parse_python
from trainer_sidecar.supervisor.program import Context, Program
from trainer_sidecar.supervisor.run import Run

_NESTED = (
    "The command runs once per rank, and has called torchrun, which would start all the ranks again in each. "
    "Leave out spec.launcher.kind, or name torchrun in the command itself."
)


class ScriptLauncher:
    shell_port = 0
    call = None

    def __init__(
        self, context: Context, command: Sequence[str], env: Mapping[str, str], nproc: int, is_certain: bool
    ) -> None:
        """`is_certain` says that the job asks for the command to run once per rank."""
        is_python, adapt = parse_python(command) is not None, context.adapt

        def add_variables(values: dict[str, str], orders: Orders) -> dict[str, str]:
            added = {places.SCRIPT_ENV: "1"}
            if not is_python:  # it may hide a call of torchrun
                added[places.HANDOFF_ENV] = "1"
            if not is_certain:
                added[places.PLACE_ENV] = f"{values['RANK']} {values['WORLD_SIZE']} {nproc}"
            return adapt(values, orders) | added

        context, python = replace(context, adapt=add_variables), command[0] if is_python else sys.executable
        call = messages.Handoff(tuple(command), dict(env), os.getcwd(), nproc, role="default", python=python)
        self._run: Run | None = None
        self.program: Program | None = Program(context, call)
        self.reaches_torchrun = self.done = False
        self.failure: tuple[int, str] | None = None

    @property
    def ready_stage(self) -> int | None:
        return 1 if self.program and self.program.ready else None

    @property
    def delays_exit(self) -> bool:
        return False

    def follow(self, orders: Orders) -> None:
        if orders.stages_done and self.program:
            self.program.close()
            self.program, self.done = None, True

    def start(self, run: Run, orders: Orders) -> None:
        if self.program and self.program.ready:
            self._run, run.may_yield_port = run, orders.node_rank == 0 and not orders.own_store
            self.program.start(run, orders)

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None:
        if self._run:
            self._run.fail_job("NestedLauncher", _NESTED)
        channel.close()
