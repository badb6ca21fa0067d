"""The fork server's loop: fork what the supervisor asks for, and tell it of every exit."""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import warnings

from trainer_sidecar.protocol.wire import decode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.bootstrap import store
from trainer_sidecar.supervisor.bootstrap.forked_rank import become_rank
from trainer_sidecar.supervisor.bootstrap.import_guard import Preloaded, files_of_modules
from trainer_sidecar.supervisor.bootstrap.preload import UnsafeExtra, UnsafeToFork, preload
from trainer_sidecar.supervisor.command_line import PythonCall


def main() -> None:
    first_env, started_at = dict(os.environ), time.time()
    fd, call_line, most_extras, title_room = sys.argv[1:]
    with socket.socket(fileno=int(fd)) as connection:
        connection.set_inheritable(False)
        call = decode(call_line, PythonCall)
        gc.disable()  # imports make little garbage, and many passes over it
        try:
            reads = preload(call, int(most_extras) if most_extras else None)
        except UnsafeExtra as error:
            connection.set_inheritable(True)
            os.execve(sys.executable, [*sys.orig_argv[:-2], str(error.safe_count), title_room], first_env)
        except UnsafeToFork as error:
            messages.send(connection, messages.Cold(str(error)))
            os._exit(0)
        loaded = Preloaded(reads, files_of_modules(), started_at)
        importlib.invalidate_caches()  # so a rank finds what is installed from now on
        gc.freeze()  # a child's collections, the one at exit above all, then leave these pages shared
        gc.enable()
        messages.send(connection, messages.Warm(tuple(set().union(*reads.values())), tuple(loaded.files.values())))
        request, fds = _serve(connection)
    os.setsid()
    if isinstance(request, messages.ForkRank):
        become_rank(request, fds, first_env, loaded)
    else:
        store.host(fds[0])


def _serve(connection: socket.socket) -> tuple[object, list[int]]:
    """Return, in a child, what it is to become. The server itself never returns."""
    exits, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda number, frame: None)
    with exits, wakeup:
        while True:
            readable = select.select([connection, exits], [], [])[0]
            if exits in readable:
                exits.recv(4096)
                _report_exits(connection)
            if connection in readable:
                line, fds = _receive(connection)
                request: object = decode(line, messages.ForkRank, messages.ForkStore)
                if (pid := _fork()) == 0:
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    signal.set_wakeup_fd(-1)
                    return request, fds
                for fd in fds:
                    os.close(fd)
                messages.send(connection, messages.Forked(pid))


def _fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # of OpenBLAS's threads, which it makes again in the child
        return os.fork()


def _report_exits(connection: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            messages.send(connection, messages.Exited(*ended))


def _receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Read one line and not a byte more: the next request's files come with its first byte."""
    line, fds = b"", []
    while not line.endswith(b"\n"):
        ahead = connection.recv(65536, socket.MSG_PEEK)
        if not ahead:
            os._exit(0)
        data, attached, _, _ = socket.recv_fds(connection, ahead.find(b"\n") + 1 or len(ahead), 4)
        line += data
        fds += attached
        if len(line) > messages.MAX_LINE_BYTES:
            sys.exit(f"rtj: the fork server got a request beyond the limit of {messages.MAX_LINE_BYTES} bytes")
    return line, fds
