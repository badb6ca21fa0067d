"""Reads the stacks of this process's Python threads, for evidence of a deadlock or a crash.

The supervisor sees in /proc which threads are blocked with no timeout (`supervisor/monitor/usage.py`). That proves a
deadlock only if no running thread could end the main thread's wait. `unrelated_threads` names the threads that can't,
such as a progress bar's. In doubt a thread could, so that no healthy rank is restarted.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import linecache
import pickle
import re
import signal
import sys
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.stacks import Frame

# A thread that one of these packages has started can end only a wait inside that same package.
_SERVICES = (
    "trainer_sidecar",
    "multiprocessing.resource_sharer",
    "torch._inductor",
    "torch.utils.data",
    "tqdm",
    "tensorboard",
    "tensorboardX",
    "wandb",
    "mlflow",
    "sentry_sdk",
)
_WAKING_METHODS = frozenset(("set", "put", "put_nowait", "release", "notify", "notify_all", "set_result"))
_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_COLLECTIVES = frozenset(
    (
        "send",
        "recv",
        "isend",
        "irecv",
        "barrier",
        "broadcast",
        "all_reduce",
        "all_gather",
        "gather",
        "scatter",
        "reduce",
    )
)


class ThreadStack(NamedTuple):
    """A thread of this process, as it stood when `read_stacks` was called."""

    frames: Sequence[Frame]  # outermost first
    tid: int = 0  # the kernel's; 0 if `threading` did not start it
    service: str = ""  # the package in `_SERVICES` that started it


def unrelated_threads(main: ThreadStack, others: Sequence[ThreadStack], all_tids: Collection[int]) -> set[int]:
    """Return the threads that can't end the main thread's wait, directly or by way of another."""
    if (holders := _holders(main, others)) is not None and all(each.tid for each in holders):
        return set(all_tids) - {each.tid for each in (main, *holders)}
    waited_in = {_service_of(stacks.caller(each.frames)) for each in (main, *others) if not each.service}
    return {each.tid for each in others if each.service and each.service not in waited_in}


def awaits_workers(main: ThreadStack) -> bool:
    """Whether the main thread waits for a data loader's workers."""
    return stacks.caller(main.frames) in _LOADERS


def may_communicate(others: Sequence[ThreadStack]) -> bool:
    """Whether another thread may yet issue the collective that the other ranks wait for."""
    frames = (frame for each in others if not each.service for frame in each.frames if not stacks.is_stdlib(frame))
    return any(frame.module.startswith("torch.distributed") or _calls_collectives(frame) for frame in frames)


def _calls_collectives(frame: Frame) -> bool:
    return not ({"dist", "distributed"}.isdisjoint(frame.names) and _COLLECTIVES.isdisjoint(frame.names))


def _holders(main: ThreadStack, others: Sequence[ThreadStack]) -> list[ThreadStack] | None:
    """Return the threads that may hold the lock that `main` waits for, and so on in turn. None means any thread."""
    found, rest = [main], list(others)
    for waiter in found:
        if not _waits_for_a_lock(waiter):
            return None
        found += [each for each in rest if _may_release(each, waiter.frames[-1].file)]
        rest = [each for each in rest if each not in found]
    return found[1:]


def _waits_for_a_lock(thread: ThreadStack) -> bool:
    """Whether it waits for a plain lock. Events, queues, futures and joins can be ended from anywhere."""
    if not (thread.frames and _may_acquire((frame := thread.frames[-1]).source)) or stacks.is_stdlib(frame):
        return False
    source = _lock_usage_of(frame.file)
    return source is not None and frame.line in source.takes and not source.releases_freely


def _may_release(thread: ThreadStack, waiters_file: str) -> bool:
    """Whether `thread` may release a lock that code in `waiters_file` waits for."""
    if thread.service and stacks.is_library(waiters_file):
        return True
    for frame in () if thread.service else thread.frames:
        if _runs_a_callback(frame):
            return True
        if stacks.is_stdlib(frame):
            continue
        if (source := _lock_usage_of(frame.file)) is None:
            return True
        if stacks.is_library(frame.file) and not stacks.is_library(waiters_file):
            if frame.line in source.in_lock or not {"acquire", "release"}.isdisjoint(frame.names):
                return True
        elif frame.line in source.in_block or source.releases_freely:
            return True
    return False


def _runs_a_callback(frame: Frame) -> bool:
    """A `threading.Timer` and an executor's task will go on to run code that is on no stack yet."""
    is_timer = frame.module == "threading" and "interval" in frame.names
    return is_timer or (frame.module, frame.function) == ("concurrent.futures.thread", "run")


def _service_of(module: str) -> str:
    return next((package for package in _SERVICES if f"{module}.".startswith(f"{package}.")), "")


# Reading this process's threads.


def _running_threads() -> Mapping[int, threading.Thread]:
    """Return them by ident. `threading.enumerate` would take a lock, which a deadlocked thread may hold."""
    return dict(threading._active)  # type: ignore[attr-defined]


def service_tids() -> tuple[int, ...]:
    """Return the threads that the packages in `_SERVICES` have started."""
    return tuple(
        each.native_id for each in _running_threads().values() if each.native_id and _service_that_started(each)
    )


def has_waking_handler() -> bool:
    """Whether a signal, other than one that asks the process to end, has a handler that may end a wait."""
    handlers = map(signal.getsignal, signal.valid_signals() - {signal.SIGINT, signal.SIGTERM})
    own = (each for each in handlers if not _service_of(str(getattr(each, "__module__", ""))))
    return any(
        not _WAKING_METHODS.isdisjoint(code.co_names) for each in own if (code := getattr(each, "__code__", None))
    )


def read_stacks(main: int, with_others: bool) -> tuple[ThreadStack, list[ThreadStack]]:
    """Return the stack of the thread whose ident is `main`, and those of the others, without the caller's own."""
    known, frames = _running_threads(), _current_frames()
    idents = frames.keys() - {threading.get_ident()} if with_others else frames.keys() & {main}
    places = {
        ident: [
            (each.f_code, line or 0, each.f_globals.get("__name__"))
            for each, line in traceback.walk_stack(frames[ident])
        ]
        for ident in idents
    }
    del frames  # they would keep the script's tensors alive
    found = {}
    for ident, stack in places.items():
        thread = known.get(ident)
        described = [
            Frame(
                code.co_filename,
                line,
                code.co_name,
                linecache.getline(code.co_filename, line).strip(),
                str(module),
                code.co_names,
            )
            for code, line, module in reversed(stack)
        ]
        tid, service = (thread.native_id or 0, _service_that_started(thread)) if thread else (0, "")
        found[ident] = ThreadStack(described, tid, service)
    return found.pop(main, ThreadStack(())), list(found.values())


def _service_that_started(thread: threading.Thread) -> str:
    return _service_of(str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")))


def _current_frames() -> dict[int, FrameType]:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # in 3.11, a collection inside this call can deadlock
    try:
        return sys._current_frames()
    finally:
        gc.enable()


# Who can release a lock. A lock has no owner that could be asked, so the source is read instead: a lock is released
# only by a call of `release`, or at the end of a `with` block.

_MAY_ACQUIRE = re.compile(r"with\b|.*\.acquire\(")
_RELEASES = re.compile(r"\.release\b|\b__exit__\b|\benter_context\b")
_ACQUIRING_CALLS = ("acquire", "Lock", "RLock")


@dataclass(frozen=True)
class LockUsage:
    """What one source file does with locks."""

    takes: frozenset[int]  # the lines that can block only on a lock
    in_block: frozenset[int]  # the lines of all `with` blocks
    in_lock: frozenset[int]  # the lines of the blocks that call nothing to get their object: `with self._lock:`
    releases_freely: bool  # it may release one elsewhere than at the end of a `with` block that is on a stack


def _may_acquire(line: str) -> bool:
    """Whether this line may acquire a lock. It saves parsing the file in most cases."""
    return bool(_MAY_ACQUIRE.match(line))


@functools.lru_cache(maxsize=128)
def _lock_usage_of(file: str) -> LockUsage | None:
    text = "".join(linecache.getlines(file))
    try:
        return _parse_lock_usage(text) if text else None
    except (SyntaxError, ValueError, RecursionError):
        return None


def _parse_lock_usage(text: str) -> LockUsage:
    takes: set[int] = set()
    in_block: set[int] = set()
    in_lock: set[int] = set()
    other_calls: set[int] = set()
    releases_freely = bool(_RELEASES.search(text))
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.With):
            in_block.update(_lines(node))
            if any(not isinstance(item.context_expr, ast.Call) for item in node.items):
                in_lock.update(_lines(node))
                if node.body[0].lineno > node.lineno:
                    takes.add(node.lineno)
                releases_freely |= any(
                    isinstance(each, ast.Yield | ast.YieldFrom | ast.Await) for each in ast.walk(node)
                )
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            if name == "acquire":
                takes.add(node.lineno)
            elif name not in _ACQUIRING_CALLS:
                other_calls.update(_lines(node))
    return LockUsage(frozenset(takes - other_calls), frozenset(in_block), frozenset(in_lock), releases_freely)


def _lines(node: ast.With | ast.Call) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


# Crashes.

_MAX_TRACEBACK_CHARACTERS = 4000
_TOP_LEVELS = (("__main__", "<module>"), ("runpy", "_run_module_as_main"))


class Crash(NamedTuple):
    exit_code: int
    error: BaseException | None = None
    traceback: str = ""  # in place of `error`, where only its text is left

    def render(self) -> str:
        text = "".join(traceback.format_exception(self.error)) if self.error else self.traceback
        return text[-_MAX_TRACEBACK_CHARACTERS:]


def find_crash(main_thread: int) -> Crash | None:
    """Return the error that has ended the script, in a process that lives on for a thread or an exit handler."""
    if not getattr(threading, "_SHUTTING_DOWN", False):
        return None
    # Python sets `last_value` as it prints an error. So may a library, for an error that never reached the top.
    if (error := getattr(sys, "last_value", None)) and error.__traceback__:
        top = error.__traceback__.tb_frame
        if (top.f_globals.get("__name__"), top.f_code.co_name) in _TOP_LEVELS:
            return Crash(1, error)
    # A rank that multiprocessing started.
    for frame, _ in traceback.walk_stack(_current_frames()[main_thread]):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap"):
            code = frame.f_locals.get("exitcode")
            return Crash(code, traceback=_traceback_left_for_parent(frame.f_locals.get("self"))) if code else None
    return None


def _traceback_left_for_parent(process: Any) -> str:
    """torch's `spawn` prints no traceback. It leaves one in a file, which the parent reads when the rank has exited."""
    with contextlib.suppress(Exception):
        if process._target.__module__ == "torch.multiprocessing.spawn":
            with open(process._args[-1], "rb") as file:
                return str(pickle.load(file))
    return ""
