"""The supervisor's own log, the copying of its children's output, and what that output says about a failure.

A worker's stderr passes through a `Tee`, which keeps its end. When the worker fails, `error_tail` cuts that down to the
error for the pod's report, and `failed_rank_and_code` finds the rank and the signal behind a launcher's own exit code.
"""

from __future__ import annotations

import contextlib
import os
import re
import select
import signal
import threading
import time
import weakref
from typing import ClassVar

from trainer_sidecar.protocol import log_lines

_DRAIN_SECONDS = 0.2
_FINAL_FLUSH_SECONDS = 2.0
_MAX_BUFFERED_BYTES = 16384  # the container runtime buffers as much of an unfinished line


def log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"{log_lines.PREFIX}{text}\n".encode(errors="replace"))


class SharedStream:
    """A stdout or stderr that several ranks write to."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.mid_line_writer: TaggedWriter | None = None


class TaggedWriter:
    """Writes one rank's output to a `SharedStream` in whole lines, each with the rank's tag."""

    def __init__(self, stream: SharedStream, tag: str) -> None:
        self._stream, self._tag = stream, tag.encode()
        self._buffered = b""

    def write(self, target: int, data: bytes) -> None:
        """Write the finished lines of `data` to `target`. Empty `data` marks the end, and flushes the rest."""
        text = self._buffered + (data or (b"\n" if self._buffered or self._stream.mid_line_writer is self else b""))
        end = text.rfind(b"\n") + 1
        end = len(text) if len(text) - end > _MAX_BUFFERED_BYTES else end
        text, self._buffered = text[:end], text[end:]
        if not text:
            return
        with self._stream.lock:
            unfinished, lines = self._stream.mid_line_writer, text.split(b"\n")
            for index in range(unfinished is self, len(lines) - text.endswith(b"\n")) if self._tag else ():
                if not lines[index].startswith(self._tag.rstrip()):  # torch tags its tracebacks
                    lines[index] = self._tag + lines[index]
            _write_all(target, (b"" if unfinished in (None, self) else b"\n") + b"\n".join(lines))
            self._stream.mid_line_writer = None if text.endswith(b"\n") else self


class Tee:
    """A pipe whose content is copied to `target`, and whose last lines are kept. A child writes to `inlet`.

    It has a thread of its own, so that a slow reader of `target` blocks the child and not the supervisor.
    """

    _all: ClassVar[weakref.WeakSet[Tee]] = weakref.WeakSet()

    def __init__(self, target: int, writer: TaggedWriter | None = None) -> None:
        self._target = os.dup(target)
        self._write = writer.write if writer else _write_all
        self._source, self.inlet = os.pipe()
        self._readable = select.poll()
        self._readable.register(self._source, select.POLLIN)
        self._lock = threading.Lock()
        self._tail = bytearray()
        self._ended = False
        self._copied = threading.Event()
        self._all.add(self)
        threading.Thread(target=self._copy, daemon=True).start()

    def close_inlet(self) -> None:
        os.close(self.inlet)

    def tail(self) -> str:
        """Return the `error_tail` of what the child has written, after a short wait for what is still in the pipe."""
        deadline = time.monotonic() + _DRAIN_SECONDS
        while True:
            with self._lock:
                if self._ended or not self._readable.poll(0) or time.monotonic() > deadline:
                    return error_tail(bytes(self._tail))
            time.sleep(0.001)

    def flush(self) -> None:
        """Wait briefly until all output of a child that has exited is copied."""
        self._copied.wait(_DRAIN_SECONDS)

    @classmethod
    def flush_all(cls) -> None:
        """Wait until all output is copied. Call this before the supervisor exits, once its children are dead."""
        deadline = time.monotonic() + _FINAL_FLUSH_SECONDS
        for tee in list(cls._all):
            tee._copied.wait(max(0.0, deadline - time.monotonic()))

    def _copy(self) -> None:
        waiter = select.poll()
        waiter.register(self._source, select.POLLIN)
        while not self._ended:
            waiter.poll()
            with self._lock:
                data = os.read(self._source, 65536)
                self._tail += data
                del self._tail[:-_KEPT_BYTES]
                self._ended = not data
            self._write(self._target, data)
        os.close(self._source)
        os.close(self._target)
        self._copied.set()


def _write_all(target: int, data: bytes) -> None:
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(target, data) :]


# Reading a failure from stderr.

_KEPT_BYTES = 256 * 1024
_TAIL_BYTES = 3000
# Native stack frames, and the warning with which each freed CUDA event repeats an earlier CUDA error.
_NATIVE_FRAME_OR_EVENT = re.compile(rb"^(\[rank\d+\]: ?)?(frame #\d+: .*|\[W.*\(function ~CUDAEvent\))\n", re.MULTILINE)
# faulthandler's dump. Only the innermost frames of the thread that crashed are kept.
_OTHER_THREAD = re.compile(rb"^Thread 0x[0-9a-f]+.*:\n(  .*\n)*\n?|^Extension modules: .*\n", re.MULTILINE)
_CURRENT_THREAD = re.compile(rb"^(Current thread.*:\n(?:  .*\n){8})(?:  .*\n)+", re.MULTILINE)
# torchrun's own traceback, and its list of the ranks that it killed. The root cause is kept.
_TORCHRUN_TRACEBACK = re.compile(
    rb"^Traceback \(most recent call last\):\n(  .*\n)+torch\.distributed\.elastic\.[\w.]+\.ChildFailedError: *\n"
    rb"(.*\n)*?(?=Root Cause \(first observed failure\))",
    re.MULTILINE,
)


def error_tail(output: bytes) -> str:
    """Return the end of `output`, without the dumps that would push the error itself out of a report."""
    output = _TORCHRUN_TRACEBACK.sub(b"", output)
    output = _CURRENT_THREAD.sub(rb"\1", _OTHER_THREAD.sub(b"", _NATIVE_FRAME_OR_EVENT.sub(b"", output)))
    return output[-_TAIL_BYTES:].decode(errors="replace")


_KILLED = 128 + signal.SIGKILL
_KILLED_BELOW_PYTHON = 256 - signal.SIGKILL  # SIGKILL, as passed on by `sys.exit(subprocess.call(...))`
_TORCHRUN_ROOT_CAUSE = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){1,4}?"
    r"\s*rank\s*: (?P<rank>\d+).*\n\s*exitcode\s*: -(?P<number>\d+)"
)
_SPAWN = re.compile(r"ProcessExitedException: process (?P<index>\d{1,4}) terminated with signal (?P<name>SIG[A-Z]+)")
_SUBPROCESS = re.compile(r"CalledProcessError: Command .*python.* died with <Signals\.(?P<name>SIG[A-Z]+)")
_SHELL = re.compile(r"^(Killed|.*: line \d+: +\d+ Killed .*)$", re.MULTILINE)


def failed_rank_and_code(rank: int, code: int, log_tail: str, nproc: int = 1) -> tuple[int, int]:
    """Return the rank that failed and its exit code, which is 128 + N for signal N.

    A launcher or a shell exits with a code of its own when a signal ends a rank below it, but it prints the signal.
    For a command that runs once per pod, `rank` is the node rank and `nproc` is the number of its ranks.
    """
    last_error = log_tail.rpartition("Traceback (most recent call last)")[2]
    if found := _TORCHRUN_ROOT_CAUSE.search(last_error):
        return int(found["rank"]), 128 + int(found["number"])
    found = _SPAWN.search(last_error) or _SUBPROCESS.search(last_error)
    if found and found["name"] in signal.Signals.__members__:
        index = int(found.groupdict().get("index", nproc))
        return rank * nproc + index if index < nproc else rank, 128 + signal.Signals[found["name"]]
    last_lines = "\n".join(last_error.splitlines()[-3:])
    return rank, _KILLED if code == _KILLED_BELOW_PYTHON or _SHELL.search(last_lines) else code
