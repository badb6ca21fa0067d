"""The program that each rank runs, and the starting of its ranks: forked where that is safe, else cold.

The supervisor's handle on a fork server.
"""

from __future__ import annotations

import os
import re
import signal
import socket
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.pod import DesiredPodState
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor import environment, messages
from trainer_sidecar.supervisor.bootstrap.import_guard import changed_since
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import PythonCall, parse_python
from trainer_sidecar.supervisor.environment import VolumeLayout, is_set_by_rtj
from trainer_sidecar.supervisor.messages import ProcessAttributes
from trainer_sidecar.supervisor.output import Lines, SharedStream, Tee, log
from trainer_sidecar.supervisor.processes import Children, OnExit, send_signal
from trainer_sidecar.supervisor.worker_group import WorkerGroup


@dataclass(frozen=True)
class SupervisorContext:
    """What the parts of the supervisor share."""

    layout: VolumeLayout
    children: Children
    warm_start: bool
    on_change: Callable[[], None]
    warn: Callable[[str, str], None]
    adapt: Callable[[dict[str, str], DesiredPodState], dict[str, str]] = lambda values, orders: (
        values
    )  # a rank's variables


class WorkerSpawner:
    def __init__(self, context: SupervisorContext, call: messages.Handoff, stdout: int = 1, stderr: int = 2) -> None:
        self._context = context
        self._take(call, stdout, stderr)
        self._forks: ForkServerClient | None = None
        self._cold = not context.warm_start
        if context.warm_start:
            self._start_fork_server()

    def _take(self, call: messages.Handoff, stdout: int, stderr: int) -> None:
        self._call = call
        self._stdout, self._stderr = stdout, stderr
        self._env = environment.common_to_ranks(call.env, self._context.layout, call.nproc)
        self._inheritance = call.inheritance.beyond(messages.own_attributes())

    def renew(self, call: messages.Handoff, stdout: int, stderr: int) -> None:
        """The command has run again. The fork server stays, if the new call would have loaded the same."""
        self._close_streams()
        self._take(call, stdout, stderr)
        if self._cold or self._forks is None:
            return
        python = parse_python(call.argv)
        if (
            why := self._forks.why_unfit(python, self._env, call.cwd, self._inheritance)
            if python
            else "it is no script"
        ):
            log(f"replacing the fork server: {why}")
            self._forks.close()
            self._start_fork_server()

    @property
    def ready(self) -> bool:
        return self._cold or (self._forks is not None and self._forks.warm)

    @property
    def fork_server_pid(self) -> int | None:
        return self._forks.pid if self._forks else None

    def go_cold(self, reason: str) -> None:
        if not self._cold:
            self._cold = True
            self._context.warn("ColdStart", f"Ranks start cold, so restarts are slower: {reason}.")

    def start(self, run: WorkerGroup, orders: DesiredPodState) -> None:
        run.begin()
        self._cold |= orders.cold
        forks = None if self._cold else self._forks
        # What the command sends to a file or a pipe of its own stays as it is.
        is_shared = self._call.nproc > 1 and os.path.sameopenfile(self._stdout, 1)
        is_tagged = is_shared and self._env.get(log_lines.TAG_RANKS_ENV) == "true"
        streams = (SharedStream(), SharedStream()) if is_tagged else ()
        log(log_lines.ranks_marker(run.number, self._call.nproc, orders.node_rank, forks is not None, is_tagged))
        if orders.own_store:
            run.free_store_port()
        elif orders.node_rank == 0:
            with run.take_listener() as listener:
                self._start_store(run, listener, forks)
        for local_rank in range(self._call.nproc):
            values = environment.rank_variables(
                orders, local_rank, self._call.nproc, self._call.role, self._context.layout
            )
            lines = [Lines(each, log_lines.rank_tag(int(values["RANK"])) if local_rank else "") for each in streams]
            cpus = self._call.rank_cpus[local_rank] if self._call.rank_cpus else ()
            self.start_rank(run, self._context.adapt(values, orders), self._stdout, self._stderr, cpus, lines=lines)

    def start_rank(
        self,
        run: WorkerGroup,
        values: Mapping[str, str],
        stdout: int,
        stderr: int,
        cpus: Collection[int] = (),
        on_exit: Callable[[int], None] = lambda code: None,
        lines: Sequence[Lines] = (),
    ) -> None:
        """`values` are what the rank's environment has beyond the program's. `lines` are for stdout and stderr."""
        process = run.add(int(values["RANK"]), stderr, lines[1] if lines else None)
        values = {**values, **process.env}
        argv = [
            environment.expand(word, values).replace("${local_rank}", values["LOCAL_RANK"]) for word in self._call.argv
        ]
        added = environment.with_references(self._env, values)
        if self._call.virtual_local_rank:
            added |= environment.virtual_local_rank_variables(self._env, int(values["LOCAL_RANK"]))
        env = {**self._env, **added}
        wrapper = run.profiles.command_prefix(process.rank, env)

        def started(pid: int | None) -> None:
            process.pid = pid

        def exited(code: int) -> None:
            run.exited(process, code)
            on_exit(code)

        tee = Tee(stdout, lines[0]) if lines else None
        stdout, stderr = tee.inlet if tee else stdout, process.stderr.inlet
        if self._forks and not (self._cold or wrapper):
            base = self._forks.env
            changed = {name: value for name, value in env.items() if name in added or base.get(name) != value}
            request = messages.ForkRank(tuple(argv), changed, self._call.cwd, tuple({*base} - {*env}), tuple(cpus))
            self._forks.fork(request, [stdout, stderr], started, exited)
        else:
            spawn, own = (
                self._context.children.spawn,
                replace(self._inheritance, cpus=tuple(cpus or self._inheritance.cpus)),
            )
            started(
                spawn([*wrapper, *argv], env, self._call.cwd, exited, stdout=stdout, stderr=stderr, inheritance=own)
            )
        process.stderr.close_inlet()
        if tee:
            tee.close_inlet()

    def close(self) -> None:
        if self._forks:
            self._forks.close()
        self._close_streams()

    def _close_streams(self) -> None:
        for fd in {self._stdout, self._stderr} - {1, 2}:
            os.close(fd)

    def _start_fork_server(self) -> None:
        if python := parse_python(self._call.argv):
            children, on_change = self._context.children, self._context.on_change
            self._forks = ForkServerClient(
                python,
                self._env,
                self._call.cwd,
                self._inheritance,
                children,
                on_change,
                self.go_cold,
                self._replace_fork_server,
            )
        else:
            self.go_cold(f"{self._call.argv[0]} is not a Python script or module")

    def _replace_fork_server(self) -> None:
        if not self._cold:
            log("the fork server died: starting another")
            self._start_fork_server()
            self._context.on_change()

    def _start_store(self, run: WorkerGroup, listener: socket.socket, forks: ForkServerClient | None) -> None:
        """The store lives outside the ranks, as under torchrun, so that rank 0 can end before the others."""
        on_exit = lambda code: run.hosts_store(None)  # noqa: E731
        if forks:
            forks.fork(messages.ForkStore(), [listener.fileno()], run.hosts_store, on_exit)
            return
        fd = listener.fileno()
        python = os.path.join(self._call.cwd, self._call.python) if os.sep in self._call.python else self._call.python
        argv = [python, "-m", "trainer_sidecar.supervisor.bootstrap.store", str(fd)]
        run.hosts_store(self._context.children.spawn(argv, self._env, "/", on_exit, pass_fds=[fd]))


# `-c` puts the user's folder first on the path, and whatever it names would stay in the ranks' `__main__`.
_BOOTSTRAP = (
    "__import__('sys').path[0] or __import__('sys').path.pop(0);"
    "__import__('trainer_sidecar.supervisor.bootstrap.fork_server', fromlist=['main']).main()"
)
_TITLE_ROOM = " " * 256  # a rank overwrites the command line with its own
# By the loader, Python or native code, where the server can't see it.
_READ_AT_START = re.compile(
    r"PYTHON.*|PATH|HOME|LANG|TZ|GLIBC_TUNABLES"
    r"|(LD|LC|MALLOC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|GLOG|TORCH|PYTORCH|ATEN|C10|DNNL|ONEDNN|CUDA|HIP)_.*"
)


class ForkServerClient:
    def __init__(
        self,
        python: PythonCall,
        env: Mapping[str, str],
        cwd: str,
        inheritance: ProcessAttributes,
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

    def why_unfit(
        self, python: PythonCall, env: Mapping[str, str], cwd: str, inheritance: ProcessAttributes
    ) -> str | None:
        """Say why the server can't stand for a fresh process of another call of torchrun, if it can't."""
        if (replace(python, arguments=()), cwd, inheritance) != self._origin:
            return "the script, its folder or its limits have changed"
        for name in sorted(name for name in {*env, *self.env} if env.get(name) != self.env.get(name)):
            if (
                name in self._loaded.variables
                or _READ_AT_START.fullmatch(name)
                or not (self.warm or is_set_by_rtj(name))
            ):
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
