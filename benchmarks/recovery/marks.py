"""Runs in each rank: logs its progress to the working folder, and takes the benchmark's instructions from there."""

import os
import signal
import threading
import time
from pathlib import Path

PODS = 3


def _rank() -> str:
    return os.environ["RANK"]  # a restart within the process may change it


def mark(event: str) -> None:
    with open("marks", "a") as marks:
        marks.write(f"{time.time()} {_rank()} {event}\n")


def mark_start() -> None:
    mark("started")
    with open(f"place-{_rank()}", "w") as place:
        place.write(f"{os.environ['POD']} {os.environ['NODE']}")


def end_step(step: int, resumed: int, share: float = 1.0) -> None:
    """`step` and `resumed` count the steps that were finished before this one, and before this start."""
    if _rank() == "0":
        with open("steps", "a") as steps:
            steps.write(f"{step + 1} {time.time()} {share}\n")
    Path(f"stepped-on-{os.environ['NODE']}").touch()
    if step == resumed:
        mark("stepped")
    if step == resumed + 30:
        mark("settled")
    if _take("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if _take("stop"):
        os.kill(os.getpid(), signal.SIGTERM)
    if _take("hang"):
        lock = threading.Lock()
        with lock:
            lock.acquire()


def _take(instruct: str) -> bool:
    if not os.path.exists(path := f"{instruct}-{_rank()}"):
        return False
    os.unlink(path)
    mark(instruct)
    return True
