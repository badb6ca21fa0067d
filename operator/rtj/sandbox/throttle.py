"""Slows a node without cgroups, by stopping and continuing the processes of its containers."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterable
from pathlib import Path

_PERIOD_SECONDS = 0.02
_PERIODS_PER_SCAN = 10


class Throttle:
    def __init__(self) -> None:
        self._released = threading.Event()
        self._thread: threading.Thread | None = None

    def set_speed(self, speed: float) -> None:
        """Let containers run for this share of the time. 1 leaves them alone."""
        if self._thread:
            self._released.set()
            self._thread.join()
            self._released.clear()
            self._thread = None
        if speed < 1:
            self._thread = threading.Thread(target=self._cycle, args=(speed,), daemon=True)
            self._thread.start()

    def _cycle(self, speed: float) -> None:
        while not self._released.is_set():
            pids = _container_processes()
            for _ in range(_PERIODS_PER_SCAN):
                _signal(pids, signal.SIGSTOP)
                time.sleep(_PERIOD_SECONDS * (1 - speed))
                _signal(pids, signal.SIGCONT)
                time.sleep(_PERIOD_SECONDS * speed)


def is_container_work(status: str) -> bool:
    """Judge a /proc/PID/status as the node sees it. A container's process has a second pid, in its own namespace."""
    fields = dict(line.split(":", 1) for line in status.splitlines() if ":" in line)
    return len(fields["NSpid"].split()) > 1 and fields["Name"].strip() != "pause"


def _container_processes() -> list[int]:
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if is_container_work(Path("/proc", pid, "status").read_text(errors="replace")):
                pids.append(int(pid))
    return pids


def _signal(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
