"""The fork server: a process that pays for `import torch` once, and from which the ranks of every attempt are forked.

It runs under the user's Python, with the ranks' environment. After the imports it sends `ForkServerReady`, or
`NeedsColdStart` if forking is unsafe. Then it forks what the supervisor's `ForkServerClient` asks for, and reports each
child's exit.
"""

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

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.wire import decode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.bootstrap import store
from trainer_sidecar.supervisor.bootstrap.forked_rank import ExitNotice, become_rank
from trainer_sidecar.supervisor.bootstrap.import_guard import Preloaded, files_of_modules
from trainer_sidecar.supervisor.bootstrap.preload import UnsafeExtra, UnsafeToFork, preload
from trainer_sidecar.supervisor.command_line import PythonCall


def main() -> None:
    server_env, started_at = dict(os.environ), time.time()
    exit_notice = ExitNotice(server_env[constants.SUPERVISOR_SOCKET_ENV])
    fd, call_line, max_extras, title_padding = sys.argv[1:]
    with socket.socket(fileno=int(fd)) as connection:
        connection.set_inheritable(False)
        call = decode(call_line, PythonCall)
        gc.disable()  # imports make little garbage, but would trigger many collections
        try:
            reads = preload(call, int(max_extras) if max_extras else None)
        except UnsafeExtra as error:
            connection.set_inheritable(True)
            os.execve(sys.executable, [*sys.orig_argv[:-2], str(error.safe_count), title_padding], server_env)
        except UnsafeToFork as error:
            messages.send(connection, messages.NeedsColdStart(str(error)))
            os._exit(0)
        preloaded = Preloaded(reads, files_of_modules(), started_at)
        importlib.invalidate_caches()  # so that a rank finds what is installed from now on
        gc.freeze()  # so that a child's collections, above all the one at exit, leave these pages shared
        gc.enable()
        messages.send(
            connection, messages.ForkServerReady(tuple(set().union(*reads.values())), tuple(preloaded.files.values()))
        )
        request, fds = _serve(connection)
    os.setsid()
    if isinstance(request, messages.ForkRank):
        become_rank(request, fds, server_env, preloaded, exit_notice)
    else:
        store.host(fds[0])


def _serve(connection: socket.socket) -> tuple[object, list[int]]:
    """Serve requests. This returns only in a forked child, with the request that it was forked for."""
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
        warnings.simplefilter("ignore", DeprecationWarning)  # about OpenBLAS's threads, which restart in the child
        return os.fork()


def _report_exits(connection: socket.socket) -> None:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            messages.send(connection, messages.Exited(*ended))


def _receive(connection: socket.socket) -> tuple[bytes, list[int]]:
    """Read one line and not a byte more: the next request's descriptors come with its first byte."""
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
