"""What `up` decided, written down for the sandbox's own processes and for later commands."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import Machine


@dataclass(frozen=True)
class Plan:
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
