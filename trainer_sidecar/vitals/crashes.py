"""Finds the error that has ended the script, in a process that lives on for a thread or an exit handler."""

from __future__ import annotations

import contextlib
import pickle
import sys
import threading
import traceback
from typing import Any, NamedTuple

from trainer_sidecar.vitals.threads import current_frames

MAX_CHARACTERS = 4000
_TOP_LEVELS = (("__main__", "<module>"), ("runpy", "_run_module_as_main"))


class Crash(NamedTuple):
    exit_code: int
    error: BaseException | None = None
    traceback: str = ""  # where only its text is left

    def render(self) -> str:
        return ("".join(traceback.format_exception(self.error)) if self.error else self.traceback)[-MAX_CHARACTERS:]


def find(main_thread: int) -> Crash | None:
    if not getattr(threading, "_SHUTTING_DOWN", False):
        return None
    # Python leaves it there as it prints it. So may a library, with an error that never reached the top.
    if (error := getattr(sys, "last_value", None)) and error.__traceback__:
        top = error.__traceback__.tb_frame
        if (top.f_globals.get("__name__"), top.f_code.co_name) in _TOP_LEVELS:
            return Crash(1, error)
    # A rank that multiprocessing started.
    for frame, _ in traceback.walk_stack(current_frames()[main_thread]):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            code = frame.f_locals.get("exitcode")
            return Crash(code, traceback=_left_for_parent(frame.f_locals.get("self"))) if code else None
    return None


def _left_for_parent(process: Any) -> str:
    """torch's `spawn` prints no traceback. It leaves one in a file, which the parent reads when the rank has exited."""
    with contextlib.suppress(Exception):
        if process._target.__module__ == "torch.multiprocessing.spawn":
            with open(process._args[-1], "rb") as file:
                return str(pickle.load(file))
    return ""
