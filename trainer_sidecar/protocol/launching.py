"""How a pod's command is launched: the settings that the operator puts in the pod's environment for that."""

from __future__ import annotations

import enum
import re
from dataclasses import dataclass

from trainer_sidecar.protocol.wire import tagged

NO_PYTHON = "rtj: the image has no Python 3.10 or newer"  # the start of the termination message of start.sh
MPIRUN = re.compile(r"(?<![\w.-])(mpirun|mpiexec|orterun|prterun)(\.openmpi)?(?![\w./-])")


class LauncherKind(str, enum.Enum):
    AUTO = "Auto"
    TORCH = "Torch"
    PROCESS = "Process"
    MPI = "MPI"
    XLA = "XLA"


@tagged("MpiOptions")
@dataclass(frozen=True)
class MpiOptions:
    processes: int | None = None
    flags: tuple[str, ...] = ()
