"""The supervisor's handle on a fork server."""

from __future__ import annotations

import re
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.children import Children, OnExit, send_signal
from trainer_sidecar.supervisor.command_line import PythonCall
from trainer_sidecar.supervisor.environment import is_ours
from trainer_sidecar.supervisor.forkserver.copies import changed_since
from trainer_sidecar.supervisor.inheritance import Inheritance

# `-c` puts the user's folder first on the path, and whatever it names would stay in the ranks' `__main__`.
_BOOTSTRAP = (
    "__import__('sys').path[0] or __import__('sys').path.pop(0);"
    "__import__('trainer_sidecar.supervisor.forkserver.server', fromlist=['main']).main()"
)
_TITLE_ROOM = " " * 256  # a rank overwrites the command line with its own
# By the loader, Python or native code, where the server can't see it.
_READ_AT_START = re.compile(
    r"PYTHON.*|PATH|HOME|LANG|TZ|GLIBC_TUNABLES"
    r"|(LD|LC|MALLOC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|GLOG|TORCH|PYTORCH|ATEN|C10|DNNL|ONEDNN|CUDA|HIP)_.*"
)


class ForkClient:
    def __init__(
        self,
        python: PythonCall,
        env: Mapping[str, str],
        cwd: str,
        inheritance: Inheritance,
        children: Children,
        on_change: Callable[[], None],
        on_cold: Callable[[str], None],
        on_lost: Callable[[], None],
    ) -> None:
        """`on_cold` says that forking won't work, and `on_lost` that a server which did work has died."""
        self.warm = False
        self.env = env
        self._origin = replace(python, arguments=()), cwd, inheritance
        self._started_at = time.time()
        self._loaded = messages.Warm()
        self._children = children
        self._on_change = on_change
        self._on_cold, self._on_lost = on_cold, on_lost
        self._closed = False
        self._asked: deque[tuple[Callable[[int], None], OnExit]] = deque()
        ours, theirs = socket.socketpair()
        with theirs:
            call = encode(replace(python, arguments=())).decode().rstrip()
            argv = [python.interpreter, *python.options, "-c", _BOOTSTRAP, str(theirs.fileno()), call, "", _TITLE_ROOM]
            self.pid = children.spawn(
                argv, env, cwd, self._server_exited, pass_fds=[theirs.fileno()], inheritance=inheritance
            )
        expected = (messages.Warm, messages.Cold, messages.Forked, messages.Exited)
        self._channel = Channel(ours, expected, self._hear, lambda channel: None)

    def why_unfit(self, python: PythonCall, env: Mapping[str, str], cwd: str, inheritance: Inheritance) -> str | None:
        """Say why the server can't stand for a fresh process of another call of torchrun, if it can't."""
        if (replace(python, arguments=()), cwd, inheritance) != self._origin:
            return "the script, its folder or its limits have changed"
        for name in sorted(name for name in {*env, *self.env} if env.get(name) != self.env.get(name)):
            if name in self._loaded.variables or _READ_AT_START.fullmatch(name) or not (self.warm or is_ours(name)):
                return f"{name} has changed"
        path = changed_since(self._loaded.files, self._started_at)
        return path and f"{path} has changed"

    def fork(self, request: object, fds: Sequence[int], on_pid: Callable[[int], None], on_exit: OnExit) -> None:
        self._asked.append((on_pid, on_exit))
        self._channel.send(request, fds)

    def close(self) -> None:
        self._closed = True
        if self.pid:
            send_signal(self.pid, signal.SIGKILL)

    def _hear(self, channel: Channel, message: object) -> None:
        if isinstance(message, messages.Warm):
            self.warm, self._loaded = True, message
        elif isinstance(message, messages.Cold) and not self._closed:
            self._on_cold(message.reason)
        elif isinstance(message, messages.Forked):
            on_pid, on_exit = self._asked.popleft()
            self._children.watch(message.pid, on_exit)
            on_pid(message.pid)
        elif isinstance(message, messages.Exited):
            self._children.exited(message.pid, message.status)
        self._on_change()

    def _server_exited(self, code: int) -> None:
        """Its ranks go on, as the supervisor's own children."""
        self.pid = None
        self._channel.drain()
        self._channel.close()
        if self._closed:
            return
        if self.warm:
            self._on_lost()
        else:
            self._on_cold(f"the fork server exited with code {code}")
        while self._asked:
            self._asked.popleft()[1](code or 1)
