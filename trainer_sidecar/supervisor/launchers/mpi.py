"""The first pod runs mpirun, and every pod starts the ranks that MPI launches on it.

mpirun's hosts, settings and ranks. Pure.

The port on which a pod runs the commands of its own job's mpirun, and nobody else's.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import os
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.launching import MPIRUN, MpiOptions
from trainer_sidecar.protocol.pod import DesiredPodState, RankFailure
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, decode, encode
from trainer_sidecar.supervisor import environment, messages
from trainer_sidecar.supervisor.attempt import listen_on
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import calls_program
from trainer_sidecar.supervisor.launchers import mpi_agents
from trainer_sidecar.supervisor.launchers.mpi_agents import Challenge, CommandResult, HostDirectory, SignedCommand, sign
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.worker_group import WorkerGroup

_CULPRIT_SECONDS = 2.0  # for the rank that made mpirun give up to be reported first
_NO_MPIRUN = "The launcher MPI needs Open MPI in the image, and there is no mpirun on its PATH."


class MpiLauncher:
    """A command that calls mpirun runs on the first pod alone. Any other is the program of an mpirun that rtj makes."""

    reaches_torchrun = False
    call = None
    failure: tuple[int, str] | None = None

    def __init__(self, context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], nproc: int) -> None:
        self._context, self._command, self._nproc = context, command, nproc
        self._options = decode(env[constants.MPI_ENV], MpiOptions) if constants.MPI_ENV in env else MpiOptions()
        self._env = environment.with_library(env, context.layout)
        self._live: tuple[WorkerGroup, DesiredPodState] | None = None
        self._key = ""
        self._has_ranks = self.done = False
        self.program: WorkerSpawner | None = None
        self._calls_mpirun = calls_program(command, MPIRUN)
        if not self._calls_mpirun:
            rank_env = {**env, **exported_variables(self._options.flags)}
            self.program = WorkerSpawner(
                context, messages.Handoff(tuple(command), rank_env, os.getcwd(), nproc, "", "")
            )
        elif self._options.flags:
            context.warn("MpiFlagsIgnored", "The command calls mpirun itself, so launcher.mpi.flags is not used.")
        self._folder = context.layout.mpi_directory.parent
        self._folder.mkdir(exist_ok=True)
        self._shell_agent, self._rank_agent = (self._write_agent(name) for name in ("remote_shell", "rank_proxy"))
        self._shell = CommandServer(lambda: self._key if self._is_open else "", self._run_daemon)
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

    def follow(self, orders: DesiredPodState) -> None:
        self._key = orders.attempt.shell_key if orders.attempt else ""
        if orders.stages_done and not self.done:
            if self.program:
                self.program.close()
            self.program, self.done = None, True

    def start(self, run: WorkerGroup, orders: DesiredPodState) -> None:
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
            self._run_mpirun(run, orders, {**default_variables(*map(str, folders)), **self._env})

    def hand_off(self, channel: Channel, call: messages.Handoff) -> None:
        """The stand-in of a rank that fails or is stopped is kept waiting, or mpirun would kill the other ranks."""
        if not (self._live and self._is_open and "OMPI_COMM_WORLD_RANK" in call.env):
            channel.close()
            return
        (run, orders), self._has_ranks = self._live, True
        program = self.program or WorkerSpawner(replace(self._context, warm_start=False), call)
        values = {name: value for name, value in call.env.items() if self._env.get(name) != value}
        values.pop("PYTHONPATH", None)  # the program has it, with rtj's folders in front
        values |= environment.attempt_variables(orders) | torch_variables(call.env)
        values["GROUP_RANK"] = str(orders.node_rank)

        def exited(code: int) -> None:
            if not (code or run.is_stopping):
                channel.send(messages.Release())

        stdout, stderr = channel.take_fds()
        program.start_rank(run, values, stdout, stderr, call.cpus, exited)
        os.close(stdout)
        os.close(stderr)

    def _run_mpirun(self, run: WorkerGroup, orders: DesiredPodState, env: Mapping[str, str]) -> None:
        assert orders.attempt
        hosts, hostfile = orders.attempt.hosts, self._folder / "hostfile"
        slots = slots_per_pod(len(hosts), self._nproc, self._options.processes)
        hostfile.write_text(format_hostfile(hosts, slots))
        ports = dict(zip(hosts, orders.attempt.shell_ports, strict=True))
        self._context.layout.mpi_directory.write_bytes(encode(HostDirectory(orders.attempt.shell_key, ports)))
        values = {
            **environment.attempt_variables(orders),
            "WORLD_SIZE": str(sum(slots)),
            constants.HOSTFILE_ENV: str(hostfile),
        }
        made = ["mpirun", "-np", values["WORLD_SIZE"], *self._options.flags, self._rank_agent]
        argv = [environment.expand(word, values) for word in (self._command if self._calls_mpirun else made)]
        wiring = agent_variables(str(hostfile), self._shell_agent, self._rank_agent if self._calls_mpirun else None)
        log(f"attempt {run.number}: running mpirun with {sum(slots)} slot(s) on {len(hosts)} pod(s)")
        stderr, run.has_launcher = Tee(2), True

        def exited(code: int) -> None:
            delay = _CULPRIT_SECONDS if code and self._has_ranks and run.aborted_at is None else 0.0
            asyncio.get_running_loop().call_later(delay, self._note_end, run, code, stderr)

        env = {**env, **environment.with_references(env, values), **wiring}
        self._context.children.spawn(argv, env, os.getcwd(), exited, stderr=stderr.inlet)
        stderr.close_inlet()

    def _note_end(self, run: WorkerGroup, code: int, stderr: Tee) -> None:
        run.has_launcher = False
        if code and run.aborted_at is None:
            log(f"the command exited with code {code}")
            run.note_failure(RankFailure(0, code, time.time(), stderr.tail()))
        self._context.on_change()

    async def _run_daemon(self, text: str) -> CommandResult:
        ended: asyncio.Queue[int] = asyncio.Queue()
        stderr = Tee(2)
        self._context.children.spawn(["sh", "-c", text], self._env, os.getcwd(), ended.put_nowait, stderr=stderr.inlet)
        stderr.close_inlet()
        code = await ended.get()
        return CommandResult(code, stderr.tail() if code else "")

    def _write_agent(self, name: str) -> str:
        library, path = str(self._context.layout.library), self._folder / name
        code = f"import sys; sys.path.insert(0, {library!r}); from {mpi_agents.__name__} import {name}; {name}()"
        path.write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-I", "-S", "-c", code])} "$@"\n')
        path.chmod(0o755)
        return str(path)


_FROM_OPEN_MPI = {
    "RANK": "OMPI_COMM_WORLD_RANK",
    "WORLD_SIZE": "OMPI_COMM_WORLD_SIZE",
    "LOCAL_RANK": "OMPI_COMM_WORLD_LOCAL_RANK",
    "LOCAL_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


def slots_per_pod(pods: int, nproc: int, processes: int | None) -> list[int]:
    """Every pod gets one at least, whatever size the job has been given since `processes` was checked."""
    each, more = divmod(min(max(processes or pods * nproc, pods), pods * nproc), pods)
    return [each + (index < more) for index in range(pods)]


def format_hostfile(hosts: Sequence[str], slots: Sequence[int]) -> str:
    return "".join(f"{host} slots={count}\n" for host, count in zip(hosts, slots, strict=True))


def default_variables(session_folder: str, memory_folder: str) -> dict[str, str]:
    """The user's own variables and flags win over these. PRTE's are for Open MPI 5."""
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",  # the cores that a pod sees are not all its own
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_rmaps_base_mapping_policy": "slot",  # so that a pod's ranks are neighbours
        "PRTE_MCA_rmaps_default_mapping_policy": "slot",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # it needs ptrace
        "OMPI_MCA_regx": "naive",  # the default can't pack every list of host names
        # What killed ranks leave in these is cleared.
        "OMPI_MCA_orte_tmpdir_base": session_folder,
        "PRTE_MCA_prte_tmpdir_base": session_folder,
        "OMPI_MCA_btl_vader_backing_directory": memory_folder,
    }


def agent_variables(hostfile: str, shell_agent: str, rank_agent: str | None) -> dict[str, str]:
    variables = {
        "OMPI_MCA_orte_default_hostfile": hostfile,
        "PRTE_MCA_prte_default_hostfile": hostfile,
        "OMPI_MCA_plm_rsh_agent": shell_agent,
        "PRTE_MCA_plm_ssh_agent": shell_agent,
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # only the first pod knows where to dial
        "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
    }
    if rank_agent:
        variables |= {"OMPI_MCA_orte_fork_agent": rank_agent, "PRTE_MCA_odls_base_exec_agent": rank_agent}
    return variables


def exported_variables(flags: Sequence[str]) -> dict[str, str]:
    """Return what `-x NAME=value` sets. The fork server needs it before any rank exists."""
    settings = (word.partition("=") for before, word in pairwise(flags) if before == "-x")
    return {name: value for name, is_set, value in settings if is_set}


def torch_variables(rank_env: Mapping[str, str]) -> dict[str, str]:
    """With these, `init_process_group` and `Training` work as under torchrun."""
    return {name: rank_env[source] for name, source in _FROM_OPEN_MPI.items()}


_ANSWER_SECONDS = 10.0
_MAX_STRANGERS = 64  # or they could use up the supervisor's descriptors


class CommandServer:
    """`key` returns the live attempt's, or nothing while no command may run."""

    def __init__(self, key: Callable[[], str], run: Callable[[str], Awaitable[CommandResult]]) -> None:
        self._key, self._run = key, run
        self._strangers: list[asyncio.StreamWriter] = []  # the oldest first
        listener = listen_on(0)
        self.port: int = listener.getsockname()[1]
        self._server = asyncio.ensure_future(asyncio.start_server(self._serve, sock=listener, limit=MAX_MESSAGE_BYTES))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ignored = (OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ignored):
            if (text := await self._admit(reader, writer)) is not None:
                writer.write(encode(await self._run(text)))
                await writer.drain()

    async def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str | None:
        challenge = Challenge(secrets.token_hex(16))
        writer.write(encode(challenge))
        self._strangers.append(writer)
        if len(self._strangers) > _MAX_STRANGERS:  # were the newest refused, silent callers could keep mpirun out
            self._strangers.pop(0).close()
        try:
            command = decode(await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS), SignedCommand)
        finally:
            if writer in self._strangers:
                self._strangers.remove(writer)
        key = self._key()
        is_signed = hmac.compare_digest(command.signature.encode(), sign(key, challenge, command.text).encode())
        return command.text if key and is_signed else None
