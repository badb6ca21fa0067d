"""The supervisor's log, and the passing on of a child's output.

The end of a process's stderr, without the dumps that would push its error out of a report. Pure.

The signal that ended a rank, where a launcher or a shell above it exited with a code of its own. Pure.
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

_CATCH_UP_SECONDS = 0.2
_LAST_WORDS_SECONDS = 2.0
_LONGEST_HELD_BYTES = 16384  # the container runtime holds back an unfinished line for as long


def log(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"rtj: {text}\n".encode(errors="replace"))


class SharedStream:
    """A stdout or stderr of several ranks."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.in_mid_line: Lines | None = None


class Lines:
    """One rank's part of a shared stream: whole lines, each with the rank's tag."""

    def __init__(self, stream: SharedStream, tag: str) -> None:
        self._stream, self._tag = stream, tag.encode()
        self._held = b""

    def write(self, target: int, data: bytes) -> None:
        """No data means that no more will come."""
        text = self._held + (data or (b"\n" if self._held or self._stream.in_mid_line is self else b""))
        end = text.rfind(b"\n") + 1
        end = len(text) if len(text) - end > _LONGEST_HELD_BYTES else end
        text, self._held = text[:end], text[end:]
        if not text:
            return
        with self._stream.lock:
            unfinished, lines = self._stream.in_mid_line, text.split(b"\n")
            for index in range(unfinished is self, len(lines) - text.endswith(b"\n")) if self._tag else ():
                if not lines[index].startswith(self._tag.rstrip()):  # torch tags its tracebacks
                    lines[index] = self._tag + lines[index]
            _write_all(target, (b"" if unfinished in (None, self) else b"\n") + b"\n".join(lines))
            self._stream.in_mid_line = None if text.endswith(b"\n") else self


class Tee:
    """A pipe that is copied to `target`, with its last lines kept.

    It has a thread of its own, so that a slow reader of `target` holds up the child and not the supervisor.
    """

    _all: ClassVar[weakref.WeakSet[Tee]] = weakref.WeakSet()

    def __init__(self, target: int, lines: Lines | None = None) -> None:
        self._target = os.dup(target)
        self._write = lines.write if lines else _write_all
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
        deadline = time.monotonic() + _CATCH_UP_SECONDS
        while True:
            with self._lock:
                if self._ended or not self._readable.poll(0) or time.monotonic() > deadline:
                    return error_tail(bytes(self._tail))
            time.sleep(0.001)

    def flush(self) -> None:
        """Give the last output of an ended child a moment to get out."""
        self._copied.wait(_CATCH_UP_SECONDS)

    @classmethod
    def flush_all(cls) -> None:
        """Call this before the supervisor exits, once its children are dead."""
        deadline = time.monotonic() + _LAST_WORDS_SECONDS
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


_KEPT_BYTES = 256 * 1024
_TAIL_BYTES = 3000
# After an error of CUDA's, each event that is freed repeats it.
_NATIVE_FRAME_OR_EVENT = re.compile(rb"^(\[rank\d+\]: ?)?(frame #\d+: .*|\[W.*\(function ~CUDAEvent\))\n", re.MULTILINE)
# faulthandler's. Of the thread that crashed, the innermost frames stay.
_OTHER_THREAD = re.compile(rb"^Thread 0x[0-9a-f]+.*:\n(  .*\n)*\n?|^Extension modules: .*\n", re.MULTILINE)
_CURRENT_THREAD = re.compile(rb"^(Current thread.*:\n(?:  .*\n){8})(?:  .*\n)+", re.MULTILINE)
# torchrun's own traceback, and its list of the ranks that it ended. The root cause stays.
_TORCHRUN_TRACEBACK = re.compile(
    rb"^Traceback \(most recent call last\):\n(  .*\n)+torch\.distributed\.elastic\.[\w.]+\.ChildFailedError: *\n"
    rb"(.*\n)*?(?=Root Cause \(first observed failure\))",
    re.MULTILINE,
)


def error_tail(output: bytes) -> str:
    output = _TORCHRUN_TRACEBACK.sub(b"", output)
    output = _CURRENT_THREAD.sub(rb"\1", _OTHER_THREAD.sub(b"", _NATIVE_FRAME_OR_EVENT.sub(b"", output)))
    return output[-_TAIL_BYTES:].decode(errors="replace")


_KILLED = 128 + signal.SIGKILL
_PASSED_ON = 256 - signal.SIGKILL  # by `sys.exit(subprocess.call(...))`
_TORCHRUN_ROOT_CAUSE = re.compile(
    r"Root Cause \(first observed failure\):\n(?:.*\n){1,4}?"
    r"\s*rank\s*: (?P<rank>\d+).*\n\s*exitcode\s*: -(?P<number>\d+)"
)
_SPAWN = re.compile(r"ProcessExitedException: process (?P<index>\d{1,4}) terminated with signal (?P<name>SIG[A-Z]+)")
_SUBPROCESS = re.compile(r"CalledProcessError: Command .*python.* died with <Signals\.(?P<name>SIG[A-Z]+)")
_SHELL = re.compile(r"^(Killed|.*: line \d+: +\d+ Killed .*)$", re.MULTILINE)


def failed_rank_and_code(rank: int, code: int, log_tail: str, nproc: int = 1) -> tuple[int, int]:
    """Return the rank that failed and its exit code, which is 128 + N for signal N.

    A command that runs once per pod, for `nproc` ranks, has the pod's index as its `rank`.
    """
    last_error = log_tail.rpartition("Traceback (most recent call last)")[2]
    if found := _TORCHRUN_ROOT_CAUSE.search(last_error):
        return int(found["rank"]), 128 + int(found["number"])
    found = _SPAWN.search(last_error) or _SUBPROCESS.search(last_error)
    if found and found["name"] in signal.Signals.__members__:
        index = int(found.groupdict().get("index", nproc))
        return rank * nproc + index if index < nproc else rank, 128 + signal.Signals[found["name"]]
    last_lines = "\n".join(last_error.splitlines()[-3:])
    return rank, _KILLED if code == _PASSED_ON or _SHELL.search(last_lines) else code
