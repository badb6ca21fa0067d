"""The program that each rank runs, and the starting of its ranks: forked where that is safe, else cold."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.pod import Orders
from trainer_sidecar.supervisor import environment, inheritance, messages
from trainer_sidecar.supervisor.children import Children
from trainer_sidecar.supervisor.command_line import parse_python
from trainer_sidecar.supervisor.fork_client import ForkClient
from trainer_sidecar.supervisor.layout import Layout
from trainer_sidecar.supervisor.output import Lines, SharedStream, Tee, log
from trainer_sidecar.supervisor.run import Run


@dataclass(frozen=True)
class Context:
    """What the parts of the supervisor share."""

    layout: Layout
    children: Children
    warm_start: bool
    on_change: Callable[[], None]
    warn: Callable[[str, str], None]
    adapt: Callable[[dict[str, str], Orders], dict[str, str]] = lambda values, orders: values  # a rank's variables


class Program:
    def __init__(self, context: Context, call: messages.Handoff, stdout: int = 1, stderr: int = 2) -> None:
        self._context = context
        self._take(call, stdout, stderr)
        self._forks: ForkClient | None = None
        self._cold = not context.warm_start
        if context.warm_start:
            self._start_fork_server()

    def _take(self, call: messages.Handoff, stdout: int, stderr: int) -> None:
        self._call = call
        self._stdout, self._stderr = stdout, stderr
        self._env = environment.common_to_ranks(call.env, self._context.layout, call.nproc)
        self._inheritance = call.inheritance.beyond(inheritance.of_this_process())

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

    def start(self, run: Run, orders: Orders) -> None:
        run.begin()
        self._cold |= orders.cold
        forks = None if self._cold else self._forks
        # What the command sends to a file or a pipe of its own stays as it is.
        is_shared = self._call.nproc > 1 and os.path.sameopenfile(self._stdout, 1)
        is_tagged = is_shared and self._env.get(log_lines.TAG_RANKS_ENV) == "true"
        streams = (SharedStream(), SharedStream()) if is_tagged else ()
        log(log_lines.start_of_ranks(run.number, self._call.nproc, orders.node_rank, forks is not None, is_tagged))
        if orders.own_store:
            run.free_store_port()
        elif orders.node_rank == 0:
            with run.take_listener() as listener:
                self._start_store(run, listener, forks)
        for local_rank in range(self._call.nproc):
            values = environment.of_rank(orders, local_rank, self._call.nproc, self._call.role, self._context.layout)
            lines = [Lines(each, log_lines.tag(int(values["RANK"])) if local_rank else "") for each in streams]
            cpus = self._call.rank_cpus[local_rank] if self._call.rank_cpus else ()
            self.start_rank(run, self._context.adapt(values, orders), self._stdout, self._stderr, cpus, lines=lines)

    def start_rank(
        self,
        run: Run,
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
        added = environment.additions(self._env, values)
        if self._call.virtual_local_rank:
            added |= environment.of_virtual_local_rank(self._env, int(values["LOCAL_RANK"]))
        env = {**self._env, **added}
        wrapper = run.profiles.wrapper(process.rank, env)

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
            self._forks = ForkClient(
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

    def _start_store(self, run: Run, listener: socket.socket, forks: ForkClient | None) -> None:
        """The store lives outside the ranks, as under torchrun, so that rank 0 can end before the others."""
        on_exit = lambda code: run.hosts_store(None)  # noqa: E731
        if forks:
            forks.fork(messages.ForkStore(), [listener.fileno()], run.hosts_store, on_exit)
            return
        fd = listener.fileno()
        python = os.path.join(self._call.cwd, self._call.python) if os.sep in self._call.python else self._call.python
        argv = [python, "-m", "trainer_sidecar.supervisor.forkserver.store", str(fd)]
        run.hosts_store(self._context.children.spawn(argv, self._env, "/", on_exit, pass_fds=[fd]))
