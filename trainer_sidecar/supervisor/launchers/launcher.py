"""The interface of a launcher, and the choice of one from `spec.launcher.kind` and the command.

    ScriptLauncher    the command is a rank, and runs once for each
    CommandLauncher   the command runs once per pod, and rtj takes over its call of torchrun if it makes one
    MpiLauncher       mpirun runs in the first pod

XLA is no launcher of its own. It adds variables to the ranks of the first two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import LauncherKind
from trainer_sidecar.protocol.pod import DesiredPodState, TorchrunCall
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import LAUNCHER_PATTERN, calls_program, is_training_script
from trainer_sidecar.supervisor.launchers.command import CommandLauncher
from trainer_sidecar.supervisor.launchers.script import ScriptLauncher
from trainer_sidecar.supervisor.processes import PodExit
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner


class Launcher(Protocol):
    """`reaches_torchrun`, `done`, `shell_port`, `ready_stage` and `call` are the fields of `PodReport`."""

    spawner: WorkerSpawner | None
    reaches_torchrun: bool
    done: bool
    shell_port: int
    failure: PodExit | None  # set if the command has failed outside training

    @property
    def ready_stage(self) -> int | None: ...

    @property
    def call(self) -> TorchrunCall | None: ...

    @property
    def delays_exit(self) -> bool:
        """Whether a pod that has had its SIGTERM must wait for more than its ranks."""

    def apply(self, desired: DesiredPodState) -> None:
        """Do what does not depend on an attempt, such as running the command up to its call of torchrun."""

    def start(self, attempt: Attempt) -> None:
        """Start `attempt` if that is possible yet. This is called at each reconcile until the attempt has started."""

    def on_handoff(self, channel: Channel, call: messages.Handoff) -> None:
        """Handle a call of torchrun, or a rank that MPI has launched. The caller blocks on `channel`."""


def choose_launcher(
    context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], per_pod: bool = False
) -> Launcher:
    """`per_pod` is true once a command that looks like a rank has turned out to start ranks itself."""
    kind = LauncherKind(env.get(constants.LAUNCHER_ENV, LauncherKind.AUTO))
    nproc = int(env.get(constants.NPROC_ENV, "1"))
    if kind is LauncherKind.MPI:
        from trainer_sidecar.supervisor.launchers.mpi import MpiLauncher

        return MpiLauncher(context, command, env, nproc)
    if kind is LauncherKind.PROCESS:
        return CommandLauncher(context, command, env, nproc, takes_over_torchrun=False)
    if kind is LauncherKind.XLA:
        env = with_xla_defaults(env)
        context = replace(context, adapt_rank_variables=lambda values, desired: xla_variables(values, desired, env))
    is_explicit = kind is not LauncherKind.AUTO
    is_rank = is_training_script(command) or (is_explicit and not calls_program(command, LAUNCHER_PATTERN))
    if is_rank and not per_pod:
        return ScriptLauncher(context, command, env, nproc, is_certain=is_explicit)
    return CommandLauncher(context, command, env, nproc)


def with_xla_defaults(env: Mapping[str, str]) -> dict[str, str]:
    """Keep a pod that knows its TPU slice from asking the node's metadata service, which has other addresses."""
    return {"TPU_SKIP_MDS_QUERY": "true", **env} if "TPU_ACCELERATOR_TYPE" in env else dict(env)


def xla_variables(values: Mapping[str, str], desired: DesiredPodState, env: Mapping[str, str]) -> dict[str, str]:
    """Adapt a rank's variables for torch-xla's PJRT runtime on a TPU. Neuron derives all of its own from torchrun's."""
    adapted = dict(values)
    if env.get("PJRT_DEVICE") != "TPU":
        return adapted
    assert desired.attempt
    adapted.update(TPU_WORKER_ID=str(desired.node_rank), TPU_WORKER_HOSTNAMES=",".join(desired.attempt.hosts))
    if values["LOCAL_WORLD_SIZE"] == "1":
        # torch-xla gives only one chip to a process that torchrun has started. Any other process drives them all.
        del adapted["TORCHELASTIC_RUN_ID"]
    return adapted
