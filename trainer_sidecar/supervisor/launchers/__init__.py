"""The ways from the user's command to running ranks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from trainer_sidecar.protocol import places
from trainer_sidecar.protocol.launching import Kind
from trainer_sidecar.protocol.pod import Call, Orders
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import LAUNCHER_PATTERN, is_training_script
from trainer_sidecar.supervisor.launchers import xla
from trainer_sidecar.supervisor.launchers.command import CommandLauncher
from trainer_sidecar.supervisor.launchers.mentions import mentions
from trainer_sidecar.supervisor.launchers.script import ScriptLauncher
from trainer_sidecar.supervisor.program import Context, Program
from trainer_sidecar.supervisor.run import Run


class Launcher(Protocol):
    program: Program | None
    reaches_torchrun: bool
    done: bool
    failure: tuple[int, str] | None  # exit code and last lines of a command that failed outside training
    shell_port: int

    @property
    def ready_stage(self) -> int | None: ...

    @property
    def call(self) -> Call | None:
        """Return the call of torchrun that the command waits in, if it matters when the command ran."""

    @property
    def delays_exit(self) -> bool:
        """Say whether a pod that was told to end has more to wait for than its ranks."""

    def follow(self, orders: Orders) -> None:
        """Do what the orders ask apart from any attempt."""

    def start(self, run: Run, orders: Orders) -> None:
        """Start the run if that is possible by now."""

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None: ...


def choose_launcher(
    context: Context, command: Sequence[str], env: Mapping[str, str], per_pod: bool = False
) -> Launcher:
    """`per_pod` says that the command, which looks like a rank, has turned out to start ranks itself."""
    kind, nproc = Kind(env.get(places.LAUNCHER_ENV, Kind.AUTO)), int(env.get(places.NPROC_ENV, "1"))
    if kind is Kind.MPI:
        from trainer_sidecar.supervisor.mpi.launcher import MpiLauncher

        return MpiLauncher(context, command, env, nproc)
    if kind is Kind.PROCESS:
        return CommandLauncher(context, command, env, nproc, takes_over=False)
    if kind is Kind.XLA:
        env = xla.with_defaults(env)
        context = replace(context, adapt=lambda values, orders: xla.adapt(values, orders, env))
    is_rank = is_training_script(command) or (kind is not Kind.AUTO and not mentions(command, LAUNCHER_PATTERN))
    if is_rank and not per_pod:
        return ScriptLauncher(context, command, env, nproc, is_certain=kind is not Kind.AUTO)
    return CommandLauncher(context, command, env, nproc)
