"""The processes of the sandbox's containers, as the kernel has them, whatever Kubernetes believes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from rtj.sandbox import Sandbox, processes
from rtj.sandbox.layout import SandboxFolder

_NODE_MODULE = "rtj.sandbox.node"


class Process(NamedTuple):
    pid: int
    node: str
    pod: str  # empty for a pod's pause process
    command: list[str]
    mib: float
    is_first: bool  # of its container
    stack: str  # its address, which an exec changes

    def __str__(self) -> str:
        return f"process {self.pid} on {self.node} ({' '.join(' '.join(self.command).split())[:80]})"


def in_containers(sandbox: Sandbox) -> list[Process]:
    statuses: dict[int, dict[str, str]] = {}
    children = defaultdict(list)
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, KeyError):
            status = dict(line.split(":", 1) for line in _read(path / "status").splitlines() if ":" in line)
            children[int(status["PPid"])].append(int(path.name))
            statuses[int(path.name)] = status
    root = processes.live_pid(SandboxFolder(sandbox.path).process_record)
    if root is None or root not in statuses:
        return []
    # A node is one pid namespace down from the control plane, and a container two.
    depth = len(statuses[root]["NSpid"].split()) + 2

    def walk(pid: int, node: str) -> Iterator[Process]:
        status, pids = statuses[pid], statuses[pid]["NSpid"].split()
        with contextlib.suppress(OSError):
            command = _read(Path(f"/proc/{pid}/cmdline")).split("\0")
            if _NODE_MODULE in command:
                node = command[command.index(_NODE_MODULE) + 1]
            if len(pids) >= depth and "VmRSS" in status:  # a zombie has none
                mib, stat = int(status["VmRSS"].split()[0]) / 1024, _read(Path(f"/proc/{pid}/stat")).split(") ")[-1]
                yield Process(pid, node, _pod(pid), command, mib, pids[-1] == "1", stat.split()[25])
        for child in children[pid]:
            yield from walk(child, node)

    return list(walk(root, ""))


def _pod(pid: int) -> str:
    variables = _read(Path(f"/proc/{pid}/environ")).split("\0")
    return next((each.removeprefix("HOSTNAME=") for each in variables if each.startswith("HOSTNAME=")), "")


def _read(path: Path) -> str:
    return path.read_text(errors="replace")
