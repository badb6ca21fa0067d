"""Reads the CPU time and the peak memory of a container's main process."""

import os

from rtj.sandbox import Sandbox
from rtj.sandbox.chart import NAMESPACE, RELEASE

OPERATOR = (f"--namespace={NAMESPACE}", f"service/{RELEASE}")  # the leader


def cpu_seconds(sandbox: Sandbox, *container: str, below_shell: bool = False) -> float:
    pid = "$(tr -d ' ' </proc/1/task/1/children)" if below_shell else "1"
    fields = sandbox.kubectl("exec", *container, "--", "sh", "-c", f"cat /proc/{pid}/stat").rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def peak_mebibytes(sandbox: Sandbox, *container: str) -> float:
    return int(sandbox.kubectl("exec", *container, "--", "grep", "VmHWM", "/proc/1/status").split()[1]) / 1024
