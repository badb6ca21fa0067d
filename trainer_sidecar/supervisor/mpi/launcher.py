"""The first pod runs mpirun, and every pod starts the ranks that MPI launches on it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trainer_sidecar.protocol import places
from trainer_sidecar.protocol.launching import MPIRUN, MpiOptions
from trainer_sidecar.protocol.pod import Failure, Orders
from trainer_sidecar.protocol.wire import decode, encode
from trainer_sidecar.supervisor import environment, messages
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.launchers.mentions import mentions
from trainer_sidecar.supervisor.mpi import agents, plan
from trainer_sidecar.supervisor.mpi.requests import Directory, Outcome
from trainer_sidecar.supervisor.mpi.shell import Shell
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.program import Context, Program
from trainer_sidecar.supervisor.run import Run

_CULPRIT_SECONDS = 2.0  # for the rank that made mpirun give up to be reported first
_NO_MPIRUN = "The launcher MPI needs Open MPI in the image, and there is no mpirun on its PATH."


class MpiLauncher:
    """A command that calls mpirun runs on the first pod alone. Any other is the program of an mpirun that rtj makes."""

    reaches_torchrun = False
    call = None
    failure: tuple[int, str] | None = None

    def __init__(self, context: Context, command: Sequence[str], env: Mapping[str, str], nproc: int) -> None:
        self._context, self._command, self._nproc = context, command, nproc
        self._options = decode(env[places.MPI_ENV], MpiOptions) if places.MPI_ENV in env else MpiOptions()
        self._env = environment.with_library(env, context.layout)
        self._live: tuple[Run, Orders] | None = None
        self._key = ""
        self._has_ranks = self.done = False
        self.program: Program | None = None
        self._calls_mpirun = mentions(command, MPIRUN)
        if not self._calls_mpirun:
            rank_env = {**env, **plan.exported(self._options.flags)}
            self.program = Program(context, messages.Handoff(tuple(command), rank_env, os.getcwd(), nproc, "", ""))
        elif self._options.flags:
            context.warn("MpiFlagsIgnored", "The command calls mpirun itself, so launcher.mpi.flags is not used.")
        self._folder = context.layout.mpi_directory.parent
        self._folder.mkdir(exist_ok=True)
        self._shell_agent, self._rank_agent = (self._write_agent(name) for name in ("remote_shell", "rank"))
        self._shell = Shell(lambda: self._key if self._is_open else "", self._run_daemon)
        self.shell_port = self._shell.port

    @property
    def ready_stage(self) -> int | None:
        return 1 if not self.done and (self.program is None or self.program.ready) else None

    @property
    def delays_exit(self) -> bool:
        """MPI kills every rank when it loses a daemon, and those of other pods may still be saving."""
        return self._has_ranks and self._live is not None and self._live[0].aborted_at is None

    @property
    def _is_open(self) -> bool:
        return self._live is not None and self._live[0].aborted_at is None and not self._live[0].is_stopping

    def follow(self, orders: Orders) -> None:
        self._key = orders.attempt.shell_key if orders.attempt else ""
        if orders.stages_done and not self.done:
            if self.program:
                self.program.close()
            self.program, self.done = None, True

    def start(self, run: Run, orders: Orders) -> None:
        assert orders.attempt
        if self.ready_stage is None or (orders.node_rank == 0 and not orders.attempt.hosts):
            return
        if not self._calls_mpirun and not shutil.which("mpirun", path=self._env.get("PATH")):
            run.fail_job("UnsuitableImage", _NO_MPIRUN)
            return
        folders = self._folder / "session", Path("/dev/shm", f"rtj-mpi-{orders.run_id}")
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.mkdir()
        run.begin()
        run.free_store_port()  # rank 0 hosts torch's store, if it wants one
        self._live, self._has_ranks = (run, orders), False
        if orders.node_rank == 0:
            self._run_mpirun(run, orders, {**plan.defaults(*map(str, folders)), **self._env})

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None:
        """The stand-in of a rank that fails or is stopped is kept waiting, or mpirun would kill the other ranks."""
        if not (self._live and self._is_open and "OMPI_COMM_WORLD_RANK" in call.env):
            channel.close()
            return
        (run, orders), self._has_ranks = self._live, True
        program = self.program or Program(replace(self._context, warm_start=False), call)
        values = {name: value for name, value in call.env.items() if self._env.get(name) != value}
        values.pop("PYTHONPATH", None)  # the program has it, with rtj's folders in front
        values |= environment.of_attempt(orders) | plan.torch_variables(call.env)
        values["GROUP_RANK"] = str(orders.node_rank)

        def exited(code: int) -> None:
            if not (code or run.is_stopping):
                channel.send(messages.Release())

        stdout, stderr = channel.take_fds()
        program.start_rank(run, values, stdout, stderr, call.cpus, exited)
        os.close(stdout)
        os.close(stderr)

    def _run_mpirun(self, run: Run, orders: Orders, env: Mapping[str, str]) -> None:
        assert orders.attempt
        hosts, hostfile = orders.attempt.hosts, self._folder / "hostfile"
        slots = plan.slots(len(hosts), self._nproc, self._options.processes)
        hostfile.write_text(plan.hostfile(hosts, slots))
        ports = dict(zip(hosts, orders.attempt.shell_ports, strict=True))
        self._context.layout.mpi_directory.write_bytes(encode(Directory(orders.attempt.shell_key, ports)))
        values = {**environment.of_attempt(orders), "WORLD_SIZE": str(sum(slots)), places.HOSTFILE_ENV: str(hostfile)}
        made = ["mpirun", "-np", values["WORLD_SIZE"], *self._options.flags, self._rank_agent]
        argv = [environment.expand(word, values) for word in (self._command if self._calls_mpirun else made)]
        wiring = plan.wiring(str(hostfile), self._shell_agent, self._rank_agent if self._calls_mpirun else None)
        log(f"attempt {run.number}: running mpirun with {sum(slots)} slot(s) on {len(hosts)} pod(s)")
        stderr, run.has_launcher = Tee(2), True

        def exited(code: int) -> None:
            delay = _CULPRIT_SECONDS if code and self._has_ranks and run.aborted_at is None else 0.0
            asyncio.get_running_loop().call_later(delay, self._note_end, run, code, stderr)

        env = {**env, **environment.additions(env, values), **wiring}
        self._context.children.spawn(argv, env, os.getcwd(), exited, stderr=stderr.inlet)
        stderr.close_inlet()

    def _note_end(self, run: Run, code: int, stderr: Tee) -> None:
        run.has_launcher = False
        if code and run.aborted_at is None:
            log(f"the command exited with code {code}")
            run.note_failure(Failure(0, code, time.time(), stderr.tail()))
        self._context.on_change()

    async def _run_daemon(self, text: str) -> Outcome:
        ended: asyncio.Queue[int] = asyncio.Queue()
        stderr = Tee(2)
        self._context.children.spawn(["sh", "-c", text], self._env, os.getcwd(), ended.put_nowait, stderr=stderr.inlet)
        stderr.close_inlet()
        code = await ended.get()
        return Outcome(code, stderr.tail() if code else "")

    def _write_agent(self, name: str) -> str:
        library, path = str(self._context.layout.library), self._folder / name
        code = f"import sys; sys.path.insert(0, {library!r}); from {agents.__name__} import {name}; {name}()"
        path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$@"\n')
        path.chmod(0o755)
        return str(path)
