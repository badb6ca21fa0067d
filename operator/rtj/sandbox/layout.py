"""The sandbox's addresses, its paths as seen from the host and from inside, and the configuration that `up` chose."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rtj.sandbox.errors import SandboxError

CONTROL_PLANE_ADDRESS = "10.99.0.1"
CONTROL_PLANE_MAC = "02:00:0a:63:00:01"
API_PORT = 6443
API_SERVICE_ADDRESS = "10.96.0.1"
SERVICE_RANGE = "10.96.0.0/16"
POD_RANGE = "10.88.0.0/16"

OPERATOR_NODE = "operator"
OPERATOR_TAINT = {"key": "dedicated", "value": "operator", "effect": "NoSchedule"}
MAX_WORKERS = 64
GPU_RESOURCE = "nvidia.com/gpu"


@dataclass(frozen=True)
class Machine:
    """The name and addresses of one node. Number 0 is the operator's node, and the workers count from 1."""

    number: int

    @property
    def name(self) -> str:
        return f"node{self.number}" if self.number else OPERATOR_NODE

    @property
    def address(self) -> str:
        return f"10.99.0.{10 + self.number}"

    @property
    def mac(self) -> str:
        return f"02:00:0a:63:00:{10 + self.number:02x}"

    @property
    def pod_range(self) -> str:
        return f"10.88.{self.number}.0/24"


@dataclass(frozen=True)
class StateFolder:
    """The files of one running cluster. They belong to the sandbox's root user, and `down` deletes them."""

    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def pki(self) -> Path:
        return self.path / "pki"

    @property
    def images(self) -> Path:
        return self.path / "images"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def control_plane_socket(self) -> Path:
        return self.path / "control-plane.sock"

    def node_socket(self, machine: Machine) -> Path:
        return self.path / f"{machine.name}.sock"

    def disk(self, machine: Machine) -> Path:
        return self.path / "disks" / machine.name

    def log(self, name: str) -> Path:
        return self.logs / f"{name}.log"


@dataclass(frozen=True)
class SandboxFolder:
    """The folder that RTJ_SANDBOX_DIR names."""

    path: Path

    @property
    def marker(self) -> Path:
        return self.path / ".rtj-sandbox"

    @property
    def shared(self) -> Path:
        return self.path / "shared"

    @property
    def state(self) -> StateFolder:
        return StateFolder(self.path / "cluster")

    @property
    def kubeconfig(self) -> Path:
        return self.state.path / "kubeconfig"

    @property
    def process_record(self) -> Path:
        return self.state.path / "process"


# Paths inside the sandbox. It has its own root file system, so they don't depend on where the host has the folders.
INNER_STATE = StateFolder(Path("/sandbox/state"))
INNER_SHARED = Path("/sandbox/shared")
INNER_PROGRAMS = Path("/sandbox/programs")
INNER_KUBECONFIG = Path("/sandbox/kubeconfig")
INNER_RUNC_WRAPPER = Path("/sandbox/runc")


@dataclass(frozen=True)
class ClusterConfig:
    """What `up` chose. It is stored in the state folder, for the sandbox's processes and for later commands."""

    workers: int
    gpus: int
    port: int
    token: str
    programs: str
    python_folders: list[str]

    @property
    def machines(self) -> list[Machine]:
        return [Machine(number) for number in range(self.workers + 1)]

    def machine(self, name: str) -> Machine:
        by_name = {machine.name: machine for machine in self.machines}
        if name not in by_name:
            raise SandboxError(f"The sandbox has no node {name!r}: choose one of {', '.join(by_name)}.")
        return by_name[name]

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text()))
