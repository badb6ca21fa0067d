"""`spec.launcher`."""

from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, rules
from trainer_sidecar.protocol.launching import Kind


class Mpi(Model):
    processes: int | None = Field(None, ge=1, le=1_000_000)
    """The processes in all, spread evenly over the pods. By default nprocPerNode on each."""

    flags: list[Annotated[str, Field(max_length=1024)]] = Field(default_factory=list, max_length=128)
    """Further arguments of mpirun, one word each."""


class Launcher(Model):
    model_config = rules({"!has(self.mpi) || (has(self.kind) && self.kind == 'MPI')": "mpi needs kind: MPI"})

    kind: Kind = Kind.AUTO
    """Torch and XLA run the command once per rank, Process once per pod, and MPI through mpirun. Auto is Torch for
    `python script.py`, and otherwise runs the command once per pod and takes over its call of torchrun."""

    warm_start: bool = True
    """Fork ranks from a process that has already imported torch."""

    independent_pods: bool = False
    """The pods are meant to train apart, as in a sweep. Otherwise pods that each train alone fail the job."""

    mpi: Mpi | None = None
    """Options for the kind MPI."""
