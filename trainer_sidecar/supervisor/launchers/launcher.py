"""The ways from the user's command to running ranks.

What torch-xla's PJRT runtime needs beyond torchrun's variables. Neuron derives all of its own from those. Pure.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.pod import DesiredPodState, TorchrunCall
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import LAUNCHER_PATTERN, calls_program, is_training_script
from trainer_sidecar.supervisor.launchers.command import CommandLauncher
from trainer_sidecar.supervisor.launchers.script import ScriptLauncher
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.worker_group import WorkerGroup


class Launcher(Protocol):
    program: WorkerSpawner | None
    reaches_torchrun: bool
    done: bool
    failure: tuple[int, str] | None  # exit code and last lines of a command that failed outside training
    shell_port: int

    @property
    def ready_stage(self) -> int | None: ...

    @property
    def call(self) -> TorchrunCall | None:
        """Return the call of torchrun that the command waits in, if it matters when the command ran."""

    @property
    def delays_exit(self) -> bool:
        """Say whether a pod that was told to end has more to wait for than its ranks."""

    def follow(self, orders: DesiredPodState) -> None:
        """Do what the orders ask apart from any attempt."""

    def start(self, run: WorkerGroup, orders: DesiredPodState) -> None:
        """Start the run if that is possible by now."""

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None: ...


def choose_launcher(
    context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], per_pod: bool = False
) -> Launcher:
    """`per_pod` says that the command, which looks like a rank, has turned out to start ranks itself."""
    kind, nproc = (
        LauncherKind(env.get(constants.LAUNCHER_ENV, LauncherKind.AUTO)),
        int(env.get(constants.NPROC_ENV, "1")),
    )
    if kind is LauncherKind.MPI:
        from trainer_sidecar.supervisor.launchers.mpi import MpiLauncher

        return MpiLauncher(context, command, env, nproc)
    if kind is LauncherKind.PROCESS:
        return CommandLauncher(context, command, env, nproc, takes_over=False)
    if kind is LauncherKind.XLA:
        env = with_xla_defaults(env)
        context = replace(context, adapt=lambda values, orders: xla_variables(values, orders, env))
    is_rank = is_training_script(command) or (
        kind is not LauncherKind.AUTO and not calls_program(command, LAUNCHER_PATTERN)
    )
    if is_rank and not per_pod:
        return ScriptLauncher(context, command, env, nproc, is_certain=kind is not LauncherKind.AUTO)
    return CommandLauncher(context, command, env, nproc)


def with_xla_defaults(env: Mapping[str, str]) -> dict[str, str]:
    """A pod that knows its slice must not ask the node's metadata, which has other addresses."""
    return {"TPU_SKIP_MDS_QUERY": "true", **env} if "TPU_ACCELERATOR_TYPE" in env else dict(env)


def xla_variables(values: Mapping[str, str], orders: DesiredPodState, env: Mapping[str, str]) -> dict[str, str]:
    adapted = dict(values)
    if env.get("PJRT_DEVICE") != "TPU":
        return adapted
    assert orders.attempt
    adapted.update(TPU_WORKER_ID=str(orders.node_rank), TPU_WORKER_HOSTNAMES=",".join(orders.attempt.hosts))
    if values["LOCAL_WORLD_SIZE"] == "1":
        # torch-xla gives torchrun's only process one chip. Any other drives them all, or spawns a process for each.
        del adapted["TORCHELASTIC_RUN_ID"]
    return adapted
