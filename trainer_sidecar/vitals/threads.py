"""Which of a process's threads could end the wait of its main thread. In doubt one could.

The supervisor sees in /proc which threads are blocked for good (`supervisor/pulse/deadlocks.py`). This tells it which
of the others it may leave out, such as a progress bar's.
"""

from __future__ import annotations

import gc
import linecache
import signal
import sys
import threading
import traceback
from collections.abc import Collection, Mapping, Sequence
from types import FrameType
from typing import NamedTuple

from trainer_sidecar.vitals import locks, stacks
from trainer_sidecar.vitals.stacks import Frame

# Their threads serve only callers that wait inside the same package.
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
_WAKING = frozenset(("set", "put", "put_nowait", "release", "notify", "notify_all", "set_result"))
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


class Thread(NamedTuple):
    frames: Sequence[Frame]  # outermost first
    tid: int = 0  # the kernel's; 0 if `threading` did not start it
    service: str = ""  # the package in `_SERVICES` that started it


def bystanders(main: Thread, others: Sequence[Thread], all_tids: Collection[int]) -> set[int]:
    """Return the threads that can't end the main thread's wait, directly or by way of another."""
    if (holders := _holders(main, others)) is not None and all(each.tid for each in holders):
        return set(all_tids) - {each.tid for each in (main, *holders)}
    waited_in = {_service_of(stacks.caller(each.frames)) for each in (main, *others) if not each.service}
    return {each.tid for each in others if each.service and each.service not in waited_in}


def awaits_workers(main: Thread) -> bool:
    return stacks.caller(main.frames) in _LOADERS


def may_communicate(others: Sequence[Thread]) -> bool:
    """Say whether another thread may yet issue the collective that the other ranks wait for."""
    frames = (frame for each in others if not each.service for frame in each.frames if not stacks.is_stdlib(frame))
    return any(frame.module.startswith("torch.distributed") or _calls_collectives(frame) for frame in frames)


def _calls_collectives(frame: Frame) -> bool:
    return not ({"dist", "distributed"}.isdisjoint(frame.names) and _COLLECTIVES.isdisjoint(frame.names))


def _holders(main: Thread, others: Sequence[Thread]) -> list[Thread] | None:
    """Return all that may hold the lock that `main` waits for, or one that they wait for. None if it could be any."""
    found, rest = [main], list(others)
    for waiter in found:
        if not _waits_for_a_lock(waiter):
            return None
        found += [each for each in rest if _may_release(each, waiter.frames[-1].file)]
        rest = [each for each in rest if each not in found]
    return found[1:]


def _waits_for_a_lock(thread: Thread) -> bool:
    """Events, queues, futures and joins are built on locks too, but those are released from anywhere."""
    if not (thread.frames and locks.may_take((frame := thread.frames[-1]).source)) or stacks.is_stdlib(frame):
        return False
    source = locks.source_of(frame.file)
    return source is not None and frame.line in source.takes and not source.releases_freely


def _may_release(thread: Thread, waiters_file: str) -> bool:
    if thread.service and stacks.is_library(waiters_file):
        return True
    for frame in () if thread.service else thread.frames:
        if _runs_a_callback(frame):
            return True
        if stacks.is_stdlib(frame):
            continue
        if (source := locks.source_of(frame.file)) is None:
            return True
        if stacks.is_library(frame.file) and not stacks.is_library(waiters_file):
            if frame.line in source.in_lock or not {"acquire", "release"}.isdisjoint(frame.names):
                return True
        elif frame.line in source.in_block or source.releases_freely:
            return True
    return False


def _runs_a_callback(frame: Frame) -> bool:
    """A `Timer` and an executor's task end in code that is on no stack yet."""
    is_timer = frame.module == "threading" and "interval" in frame.names
    return is_timer or (frame.module, frame.function) == ("concurrent.futures.thread", "run")


def _service_of(module: str) -> str:
    return next((package for package in _SERVICES if f"{module}.".startswith(f"{package}.")), "")


# Reading this process's threads.


def started() -> Mapping[int, threading.Thread]:
    """By ident. `threading.enumerate` would take a lock, which a deadlocked thread may hold."""
    return dict(threading._active)  # type: ignore[attr-defined]


def service_threads() -> tuple[int, ...]:
    return tuple(each.native_id for each in started().values() if each.native_id and _starter_of(each))


def has_waking_handler() -> bool:
    """Say whether a signal, other than one that asks the process to end, has a handler that may end a wait."""
    handlers = map(signal.getsignal, signal.valid_signals() - {signal.SIGINT, signal.SIGTERM})
    own = (each for each in handlers if not _service_of(str(getattr(each, "__module__", ""))))
    return any(not _WAKING.isdisjoint(code.co_names) for each in own if (code := getattr(each, "__code__", None)))


def read(main: int, with_others: bool) -> tuple[Thread, list[Thread]]:
    """`main` is that thread's ident. The caller's own thread is left out."""
    known, frames = started(), current_frames()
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
        found[ident] = Thread(described, thread.native_id or 0, _starter_of(thread)) if thread else Thread(described)
    return found.pop(main, Thread(())), list(found.values())


def _starter_of(thread: threading.Thread) -> str:
    return _service_of(str(getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")))


def current_frames() -> dict[int, FrameType]:
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return sys._current_frames()
    gc.disable()  # in 3.11, a collection inside this call can deadlock
    try:
        return sys._current_frames()
    finally:
        gc.enable()
