"""The models of `spec.profiling` and `status.profiling`: which ranks and steps to profile, and where the traces are."""

from enum import StrEnum
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, rules
from trainer_sidecar.protocol import constants

MAX_LISTED_TRACES = 16
_MAX_STEP = 2**53 - 1  # the most that the pods' protocol takes


class StepRange(Model):
    model_config = rules({"self.stop > self.start": "stop must be greater than start"})

    start: int = Field(ge=1, le=_MAX_STEP)
    """The first profiled step. Steps count from 1."""

    stop: int = Field(ge=2, le=_MAX_STEP)
    """The first step that is no longer profiled."""


class ProfilingSpec(Model):
    model_config = rules({"has(self.workers) == has(self.steps)": "workers and steps must be set together"})

    workers: list[Annotated[str, Field(min_length=1, max_length=64)]] | None = Field(None, min_length=1, max_length=64)
    """Glob patterns over the workers' names, which are rank-0, rank-1 and so on."""

    steps: StepRange | None = None
    """The steps to capture. They can be set or changed while the job runs."""

    options: dict[str, Annotated[str, Field(max_length=512)]] = Field(default_factory=dict, max_length=32)
    """Flags of `nsys profile` by name, such as trace, each in place of rtj's own. An empty value leaves one out."""

    path: str | None = Field(None, pattern="^/", max_length=1024)
    """The folder for traces, on a volume. The default is profiles under checkpoint.path, else a folder in the pod."""

    def folder(self, checkpoint_path: str | None) -> str:
        return self.path or str(PurePosixPath(checkpoint_path or constants.SHARED_MOUNT, "profiles"))


class ProfilePhase(StrEnum):
    WAITING = "Waiting"
    CAPTURING = "Capturing"
    INTERRUPTED = "Interrupted"
    DONE = "Done"
    FAILED = "Failed"


class TraceFile(Model):
    worker: str
    """The worker that was profiled."""

    pod: str
    """The worker's pod."""

    path: str
    """The file, as the trainer container sees it: .nsys-rep from Nsight Systems, .json from torch.profiler."""

    first_step: int
    """The first step in the trace."""

    last_step: int
    """The last whole step in the trace."""


class ProfilingStatus(Model):
    phase: ProfilePhase = ProfilePhase.WAITING
    """How far the newest request has got. Interrupted means that training ended or restarted within its steps."""

    message: str | None = None
    """What went wrong, or what the traces lack."""

    path: str
    """The folder of the traces."""

    workers: list[str] = Field(default_factory=list)
    """The patterns that were asked for. Empty once the request is taken out of the spec."""

    steps: StepRange
    """The steps that were asked for."""

    traced_workers: int = 0
    """How many workers have written a trace."""

    traces: list[TraceFile] = Field(default_factory=list)
    """The first 16 traces. Any others are in the same folder."""

    attempt: int = 0
    """The newest attempt that reached the requested steps."""

    tries: int = 0
    """How many attempts have reached the requested steps."""
