"""Samples the resident memory of every operator and sidecar."""

import contextlib
import time
from pathlib import Path

from benchmarks.soak import processes
from benchmarks.soak.checks import Life, Sample
from rtj.sandbox import Sandbox, SandboxError
from rtj.sandbox.layout import OPERATOR_NODE


class Memory:
    def __init__(self, sandbox: Sandbox, table: Path) -> None:
        self._sandbox, self._table = sandbox, table
        self._lives: dict[tuple[int, str, str, str], Life] = {}
        self._leader = ""
        table.write_text("time,role,pod,pid,mib\n")

    @property
    def lives(self) -> list[Life]:
        return list(self._lives.values())

    def sample(self) -> None:
        with contextlib.suppress(SandboxError):
            self._leader = self._sandbox.faults.leader()
        now = time.time()
        with self._table.open("a") as table:
            for process in processes.in_containers(self._sandbox):
                if role := self._role(process):
                    # An operator that loses the lead starts afresh under the same pid.
                    key = process.pid, process.stack, process.pod, role
                    life = self._lives.setdefault(key, Life(role, process.pod, []))
                    life.samples.append(Sample(now, process.mib))
                    print(f"{now:.0f},{role},{process.pod},{process.pid},{process.mib:.1f}", file=table)

    def _role(self, process: processes.Process) -> str | None:
        if not process.pod:
            return None
        if process.node == OPERATOR_NODE and process.is_first:
            return "leader" if process.pod == self._leader else "standby"
        return "sidecar" if "trainer_sidecar.sidecar" in process.command else None
