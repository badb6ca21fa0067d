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
_NAMED = re.compile(
    r"(?:ProcessExitedException: process \d+ terminated with signal "  # mp.spawn
    r"|CalledProcessError: Command .*python.* died with <Signals\.)(SIG[A-Z]+)"
)
_SHELL = re.compile(r"^(Killed|.*: line \d+: +\d+ Killed .*)$", re.MULTILINE)


def behind(rank: int, code: int, log_tail: str) -> tuple[int, int]:
    """Return the rank that failed and its exit code, which is 128 + N for signal N."""
    last_error = log_tail.rpartition("Traceback (most recent call last)")[2]
    if found := _TORCHRUN.search(last_error):
        return int(found["rank"]), 128 + int(found["number"])
    if (found := _NAMED.search(last_error)) and found[1] in signal.Signals.__members__:
        return rank, 128 + signal.Signals[found[1]]
    last_lines = "\n".join(last_error.splitlines()[-3:])
    return rank, _KILLED if code == _PASSED_ON or _SHELL.search(last_lines) else code
