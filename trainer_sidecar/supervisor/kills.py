"""The signal that ended a rank, where a launcher or a shell above it exited with a code of its own. Pure."""

from __future__ import annotations

import re
import signal

_KILLED = 128 + signal.SIGKILL
_PASSED_ON = 256 - signal.SIGKILL  # by `sys.exit(subprocess.call(...))`
_TORCHRUN = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){1,4}?"
    r"\s*rank\s*: (?P<rank>\d+).*\n\s*exitcode\s*: -(?P<number>\d+)"
)
_SPAWN = re.compile(r"ProcessExitedException: process (?P<index>\d{1,4}) terminated with signal (?P<name>SIG[A-Z]+)")
_SUBPROCESS = re.compile(r"CalledProcessError: Command .*python.* died with <Signals\.(?P<name>SIG[A-Z]+)")
_SHELL = re.compile(r"^(Killed|.*: line \d+: +\d+ Killed .*)$", re.MULTILINE)


def behind(rank: int, code: int, log_tail: str, nproc: int = 1) -> tuple[int, int]:
    """Return the rank that failed and its exit code, which is 128 + N for signal N.

    A command that runs once per pod, for `nproc` ranks, has the pod's index as its `rank`.
    """
    last_error = log_tail.rpartition("Traceback (most recent call last)")[2]
    if found := _TORCHRUN.search(last_error):
        return int(found["rank"]), 128 + int(found["number"])
    found = _SPAWN.search(last_error) or _SUBPROCESS.search(last_error)
    if found and found["name"] in signal.Signals.__members__:
        index = int(found.groupdict().get("index", nproc))
        return rank * nproc + index if index < nproc else rank, 128 + signal.Signals[found["name"]]
    last_lines = "\n".join(last_error.splitlines()[-3:])
    return rank, _KILLED if code == _PASSED_ON or _SHELL.search(last_lines) else code
