"""Starts the pod's ranks: warm, by a fork of the fork server, where that is safe, and otherwise cold.

A `WorkerSpawner` stands for one call of torchrun, or for a command that is itself the rank. It outlives attempts, and
keeps a fork server (`bootstrap/fork_server.py`) that has imported torch, so that a restart does not pay for that again.
Once anything shows that a forked rank would differ from a fresh one, it starts ranks cold from then on.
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
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.bootstrap.import_guard import first_changed_file
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import PythonCall, parse_python
from trainer_sidecar.supervisor.environment import VolumeLayout, is_set_by_rtj
from trainer_sidecar.supervisor.messages import ProcessAttributes
from trainer_sidecar.supervisor.output import SharedStream, TaggedWriter, Tee, log
from trainer_sidecar.supervisor.processes import Children, OnExit, send_signal
from trainer_sidecar.supervisor.store import AttemptStore

# `-c` puts the user's folder first on the path, so that is taken off. No name is bound, as it would stay in the
# ranks' `__main__`.
_RUN_FORK_SERVER = (
    "__import__('sys').path[0] or __import__('sys').path.pop(0);"
    "__import__('trainer_sidecar.supervisor.bootstrap.fork_server', fromlist=['main']).main()"
)
_TITLE_PADDING = " " * 256  # an argument that makes room for a rank to overwrite the command line with its own
# The variables that the loader, Python or native code reads as a process starts. The fork server can't see those reads.
_READ_AT_START = re.compile(
    r"PYTHON.*|PATH|HOME|LANG|TZ|GLIBC_TUNABLES"
    r"|(LD|LC|MALLOC|OMP|GOMP|KMP|MKL|OPENBLAS|NPY|GLOG|TORCH|PYTORCH|ATEN|C10|DNNL|ONEDNN|CUDA|HIP)_.*"
)


@dataclass(frozen=True)
class SupervisorContext:
    """What launchers and spawners need of the supervisor."""

    layout: VolumeLayout
    children: Children
    warm_start: bool
    on_change: Callable[[], None]
    warn: Callable[[str, str], None]  # takes an event's reason and message
    adapt_rank_variables: Callable[[dict[str, str], DesiredPodState], dict[str, str]] = lambda values, _: values


class WorkerSpawner:
    def __init__(self, context: SupervisorContext, call: messages.Handoff, stdout: int = 1, stderr: int = 2) -> None:
        self._context = context
        self._set_call(call, stdout, stderr)
        self._fork_server: ForkServerClient | None = None
        self._is_cold = not context.warm_start
        if context.warm_start:
            self._start_fork_server()

    @property
    def is_ready(self) -> bool:
        """Whether ranks could be started at once."""
        return self._is_cold or (self._fork_server is not None and self._fork_server.is_ready)

    @property
    def fork_server_pid(self) -> int | None:
        return self._fork_server.pid if self._fork_server else None

    def replace_call(self, call: messages.Handoff, stdout: int, stderr: int) -> None:
        """Take the call of a command that has run again. Keep the fork server if a new one would load the same."""
        self._close_streams()
        self._set_call(call, stdout, stderr)
        if self._is_cold or self._fork_server is None:
            return
        reason: str | None = "the call does not run a Python script"
        if python := parse_python(call.argv):
            reason = self._fork_server.reason_to_replace(python, self._env, call.cwd, self._attributes)
        if reason:
            log(f"replacing the fork server: {reason}")
            self._fork_server.close()
            self._start_fork_server()

    def switch_to_cold_starts(self, reason: str) -> None:
        if not self._is_cold:
            self._is_cold = True
            self._context.warn("ColdStart", f"Ranks start cold, so restarts are slower: {reason}.")

    def start(self, attempt: Attempt) -> None:
        """Start the attempt: its store if this pod has node rank 0, and then each of the pod's ranks."""
        attempt.start()
        desired, call = attempt.desired, self._call
        self._is_cold |= desired.cold
        fork_server = None if self._is_cold else self._fork_server
        # Output that the command redirects to a file or a pipe of its own is never tagged.
        shares_pod_log = call.nproc > 1 and os.path.sameopenfile(self._stdout, 1)
        is_tagged = shares_pod_log and self._env.get(log_lines.TAG_RANKS_ENV) == "true"
        streams = (SharedStream(), SharedStream()) if is_tagged else ()
        log(log_lines.ranks_marker(attempt.number, call.nproc, desired.node_rank, fork_server is not None, is_tagged))
        if desired.own_store:
            attempt.leave_store_to_script()
        elif desired.node_rank == 0:
            self._start_store(attempt.store, fork_server)
        for local_rank in range(call.nproc):
            values = environment.rank_variables(desired, local_rank, call.nproc, call.role, self._context.layout)
            values = self._context.adapt_rank_variables(attempt.env | values, desired)
            tag = log_lines.rank_tag(int(values["RANK"])) if local_rank else ""
            writers = [TaggedWriter(stream, tag) for stream in streams]
            cpus = call.rank_cpus[local_rank] if call.rank_cpus else ()
            self.start_rank(attempt, values, self._stdout, self._stderr, cpus, writers=writers)

    def start_rank(
        self,
        attempt: Attempt,
        values: Mapping[str, str],
        stdout: int,
        stderr: int,
        cpus: Collection[int] = (),
        on_exit: OnExit = lambda code: None,
        writers: Sequence[TaggedWriter] = (),
    ) -> None:
        """Start one rank. `values` are its variables beyond the call's. `writers` tag its stdout and its stderr."""
        workers = attempt.workers
        worker = attempt.add_worker(int(values["RANK"]), stderr, writers[1] if writers else None)
        values = {**values, **worker.env}
        argv = [
            environment.expand(word, values).replace("${local_rank}", values["LOCAL_RANK"]) for word in self._call.argv
        ]
        added = environment.with_references(self._env, values)
        if self._call.virtual_local_rank:
            added |= environment.virtual_local_rank_variables(self._env, int(values["LOCAL_RANK"]))
        env = {**self._env, **added}
        profiler_prefix = attempt.profiles.command_prefix(worker.rank, env)

        def set_pid(pid: int | None) -> None:
            worker.pid = pid

        def on_worker_exit(code: int) -> None:
            workers.on_exit(worker, code)
            on_exit(code)

        stdout_tee = Tee(stdout, writers[0]) if writers else None
        stdout, stderr = stdout_tee.inlet if stdout_tee else stdout, worker.stderr.inlet
        if self._fork_server and not (self._is_cold or profiler_prefix):
            base = self._fork_server.env
            changed = {name: value for name, value in env.items() if name in added or base.get(name) != value}
            request = messages.ForkRank(tuple(argv), changed, self._call.cwd, tuple({*base} - {*env}), tuple(cpus))
            self._fork_server.fork(request, [stdout, stderr], set_pid, on_worker_exit)
        else:
            worker.pid = self._context.children.spawn(
                [*profiler_prefix, *argv],
                env,
                self._call.cwd,
                on_worker_exit,
                stdout=stdout,
                stderr=stderr,
                attributes=replace(self._attributes, cpus=tuple(cpus or self._attributes.cpus)),
            )
        worker.stderr.close_inlet()
        if stdout_tee:
            stdout_tee.close_inlet()

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.close()
        self._close_streams()

    def _set_call(self, call: messages.Handoff, stdout: int, stderr: int) -> None:
        self._call = call
        self._stdout, self._stderr = stdout, stderr
        self._env = environment.common_to_ranks(call.env, self._context.layout, call.nproc)
        self._attributes = call.attributes.changed_from(messages.own_attributes())

    def _close_streams(self) -> None:
        for fd in {self._stdout, self._stderr} - {1, 2}:
            os.close(fd)

    def _start_fork_server(self) -> None:
        if python := parse_python(self._call.argv):
            self._fork_server = ForkServerClient(
                python,
                self._env,
                self._call.cwd,
                self._attributes,
                self._context,
                on_unsafe=self.switch_to_cold_starts,
                on_died=self._restart_fork_server,
            )
        else:
            self.switch_to_cold_starts(f"{self._call.argv[0]} is not a Python script or module")

    def _restart_fork_server(self) -> None:
        if not self._is_cold:
            log("the fork server died: starting another")
            self._start_fork_server()
            self._context.on_change()

    def _start_store(self, store: AttemptStore, fork_server: ForkServerClient | None) -> None:
        """The store runs outside the ranks, as under torchrun, so that rank 0 can exit before the others."""
        with store.take_listener() as listener:
            fd, python = listener.fileno(), self._call.python
            if fork_server:
                fork_server.fork(messages.ForkStore(), [fd], store.on_started, store.on_exit)
                return
            python = os.path.join(self._call.cwd, python) if os.sep in python else python
            argv = [python, "-m", "trainer_sidecar.supervisor.bootstrap.store", str(fd)]
            store.on_started(self._context.children.spawn(argv, self._env, "/", store.on_exit, pass_fds=[fd]))


class ForkServerClient:
    """Starts a fork server, sends it requests, and passes the exits of its children on to `Children`."""

    def __init__(
        self,
        python: PythonCall,
        env: Mapping[str, str],
        cwd: str,
        attributes: ProcessAttributes,
        context: SupervisorContext,
        on_unsafe: Callable[[str], None],
        on_died: Callable[[], None],
    ) -> None:
        """`on_unsafe` gets the reason why forking won't work. `on_died` is called if a server that was ready exits."""
        python = replace(python, arguments=())
        self.env = env
        self._started_with = python, cwd, attributes
        self._started_at = time.time()
        self._preloaded: messages.ForkServerReady | None = None
        self._context = context
        self._on_unsafe, self._on_died = on_unsafe, on_died
        self._is_closed = False
        self._pending_forks: deque[tuple[Callable[[int], None], OnExit]] = deque()
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), encode(python).decode().rstrip(), "", _TITLE_PADDING]
            argv = [python.interpreter, *python.options, "-c", _RUN_FORK_SERVER, *arguments]
            self.pid = context.children.spawn(
                argv, env, cwd, self._on_server_exit, pass_fds=[theirs.fileno()], attributes=attributes
            )
        expected = (messages.ForkServerReady, messages.NeedsColdStart, messages.Forked, messages.Exited)
        self._channel = Channel(ours, expected, self._on_message, lambda channel: None)

    @property
    def is_ready(self) -> bool:
        return self._preloaded is not None

    def reason_to_replace(
        self, python: PythonCall, env: Mapping[str, str], cwd: str, attributes: ProcessAttributes
    ) -> str | None:
        """Return why a fork of this server would differ from a fresh process of another call of torchrun, or None."""
        if (replace(python, arguments=()), cwd, attributes) != self._started_with:
            return "the script, its folder or its limits have changed"
        preloaded = self._preloaded
        for name in sorted(name for name in {*env, *self.env} if env.get(name) != self.env.get(name)):
            # A server that is still importing may yet read any variable but rtj's own.
            may_be_read = name in preloaded.variables if preloaded else not is_set_by_rtj(name)
            if may_be_read or _READ_AT_START.fullmatch(name):
                return f"{name} has changed"
        path = first_changed_file(preloaded.files if preloaded else (), self._started_at)
        return path and f"{path} has changed"

    def fork(self, request: object, fds: Sequence[int], on_pid: Callable[[int], None], on_exit: OnExit) -> None:
        self._pending_forks.append((on_pid, on_exit))
        self._channel.send(request, fds)

    def close(self) -> None:
        self._is_closed = True
        if self.pid:
            send_signal(self.pid, signal.SIGKILL)

    def _on_message(self, channel: Channel, message: object) -> None:
        if isinstance(message, messages.ForkServerReady):
            self._preloaded = message
        elif isinstance(message, messages.NeedsColdStart) and not self._is_closed:
            self._on_unsafe(message.reason)
        elif isinstance(message, messages.Forked):
            on_pid, on_exit = self._pending_forks.popleft()
            self._context.children.watch(message.pid, on_exit)
            on_pid(message.pid)
        elif isinstance(message, messages.Exited):
            self._context.children.on_exit(message.pid, message.status)
        self._context.on_change()

    def _on_server_exit(self, code: int) -> None:
        """The ranks that the server has forked go on running, as children of the supervisor."""
        self.pid = None
        self._channel.drain()
        self._channel.close()
        if self._is_closed:
            return
        if self.is_ready:
            self._on_died()
        else:
            self._on_unsafe(f"the fork server exited with code {code}")
        while self._pending_forks:
            _, on_exit = self._pending_forks.popleft()
            on_exit(code or 1)
