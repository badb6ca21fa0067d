"""The launcher for Open MPI, which needs no sshd. The first pod runs mpirun, and each pod starts its own ranks.

    mpirun ─▶ `remote_shell` ─▶ another pod's `CommandServer` ─▶ MPI's daemon ─▶ `rank_proxy` ─▶ its `MpiLauncher`

`remote_shell` and `rank_proxy` are in `mpi_agents.py`. MPI only wires the ranks up: what it launches is a proxy, which
hands its arguments and environment to the pod's supervisor. So ranks are warm, monitored and signalled as under any
other launcher, and mpirun never sees an exit that rtj is to deal with.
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

from trainer_sidecar.protocol import constants, log_lines
from trainer_sidecar.protocol.launching import MPIRUN, MpiOptions
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState, RankFailure
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, decode, encode
from trainer_sidecar.supervisor import environment, messages
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.command_line import calls_program
from trainer_sidecar.supervisor.launchers import mpi_agents
from trainer_sidecar.supervisor.launchers.mpi_agents import Challenge, CommandResult, HostDirectory, SignedCommand, sign
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.processes import PodExit
from trainer_sidecar.supervisor.spawner import SupervisorContext, WorkerSpawner
from trainer_sidecar.supervisor.store import listen_on

_CULPRIT_SECONDS = 2.0  # mpirun's failure is reported this late, so that the rank that caused it comes first
_NO_MPIRUN = "The launcher MPI needs Open MPI in the image, and there is no mpirun on its PATH."


class MpiLauncher:
    """A command that calls mpirun runs in the first pod alone. For any other command, rtj makes the call of mpirun."""

    reaches_torchrun = False
    call = None
    failure: PodExit | None = None

    def __init__(self, context: SupervisorContext, command: Sequence[str], env: Mapping[str, str], nproc: int) -> None:
        self._context, self._command, self._nproc = context, command, nproc
        self._options = decode(env[constants.MPI_ENV], MpiOptions) if constants.MPI_ENV in env else MpiOptions()
        self._env = environment.with_library(env, context.layout)
        self._attempt: Attempt | None = None  # the last one that was started
        self._key = ""
        self._has_ranks = self.done = False
        self.spawner: WorkerSpawner | None = None
        self._calls_mpirun = calls_program(command, MPIRUN)
        if not self._calls_mpirun:
            rank_env = {**env, **exported_variables(self._options.flags)}
            call = messages.Handoff(tuple(command), rank_env, os.getcwd(), nproc, role="", python="")
            self.spawner = WorkerSpawner(context, call)
        elif self._options.flags:
            context.warn("MpiFlagsIgnored", "The command calls mpirun itself, so launcher.mpi.flags is not used.")
        self._folder = context.layout.mpi_directory.parent
        self._folder.mkdir(exist_ok=True)
        self._shell_agent, self._rank_agent = (self._write_agent(name) for name in ("remote_shell", "rank_proxy"))
        self._server = CommandServer(lambda: self._key if self._accepts_ranks else "", self._run_daemon)
        self.shell_port = self._server.port

    @property
    def ready_stage(self) -> int | None:
        return 1 if not self.done and (self.spawner is None or self.spawner.is_ready) else None

    @property
    def delays_exit(self) -> bool:
        """MPI kills every rank when it loses a daemon, and the ranks of other pods may still be saving."""
        return self._has_ranks and self._attempt is not None and not self._attempt.has_ended

    @property
    def _accepts_ranks(self) -> bool:
        return self._attempt is not None and not (self._attempt.has_ended or self._attempt.is_stopping)

    def apply(self, desired: DesiredPodState) -> None:
        self._key = desired.attempt.shell_key if desired.attempt else ""
        if desired.stages_done and not self.done:
            if self.spawner:
                self.spawner.close()
            self.spawner, self.done = None, True

    def start(self, attempt: Attempt) -> None:
        desired = attempt.desired
        assert desired.attempt
        if self.ready_stage is None or (desired.node_rank == 0 and not desired.attempt.hosts):
            return
        if not self._calls_mpirun and not shutil.which("mpirun", path=self._env.get("PATH")):
            attempt.fail_job("UnsuitableImage", _NO_MPIRUN)
            return
        folders = self._folder / "session", Path("/dev/shm", f"rtj-mpi-{desired.run_id}")
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                folder.mkdir()
        attempt.start()
        attempt.leave_store_to_script()
        self._attempt, self._has_ranks = attempt, False
        if desired.node_rank == 0:
            self._spawn_mpirun(attempt, desired.attempt, {**default_variables(*map(str, folders)), **self._env})

    def on_handoff(self, channel: Channel, call: messages.Handoff) -> None:
        """Start the rank for which a `rank_proxy` stands."""
        if not (self._attempt and self._accepts_ranks and "OMPI_COMM_WORLD_RANK" in call.env):
            channel.close()
            return
        attempt, self._has_ranks = self._attempt, True
        spawner = self.spawner or WorkerSpawner(replace(self._context, warm_start=False), call)
        values = {name: value for name, value in call.env.items() if self._env.get(name) != value}
        values.pop("PYTHONPATH", None)  # the spawner has it, with rtj's folders in front
        values |= attempt.env | torch_variables(call.env)
        values["GROUP_RANK"] = str(attempt.desired.node_rank)

        def release_proxy(code: int) -> None:
            # The proxy of a rank that fails or is stopped stays blocked, or mpirun would kill the other ranks.
            if not (code or attempt.is_stopping):
                channel.send(messages.Release())

        stdout, stderr = channel.take_fds()
        spawner.start_rank(attempt, values, stdout, stderr, call.cpus, release_proxy)
        os.close(stdout)
        os.close(stderr)

    def _spawn_mpirun(self, attempt: Attempt, members: DesiredAttempt, env: Mapping[str, str]) -> None:
        hosts, hostfile = members.hosts, self._folder / "hostfile"
        slots = slots_per_pod(len(hosts), self._nproc, self._options.processes)
        hostfile.write_text(format_hostfile(hosts, slots))
        ports = dict(zip(hosts, members.shell_ports, strict=True))
        self._context.layout.mpi_directory.write_bytes(encode(HostDirectory(members.shell_key, ports)))
        values = {**attempt.env, "WORLD_SIZE": str(sum(slots)), constants.HOSTFILE_ENV: str(hostfile)}
        own_call = ["mpirun", "-np", values["WORLD_SIZE"], *self._options.flags, self._rank_agent]
        argv = [environment.expand(word, values) for word in (self._command if self._calls_mpirun else own_call)]
        agents = agent_variables(str(hostfile), self._shell_agent, self._rank_agent if self._calls_mpirun else None)
        log(log_lines.mpirun_marker(attempt.number, sum(slots), len(hosts)))
        stderr, attempt.has_mpirun = Tee(2), True

        def on_exit(code: int) -> None:
            delay = _CULPRIT_SECONDS if code and self._has_ranks and not attempt.has_ended else 0.0
            asyncio.get_running_loop().call_later(delay, self._record_mpirun_exit, attempt, code, stderr)

        env = {**env, **environment.with_references(env, values), **agents}
        self._context.children.spawn(argv, env, os.getcwd(), on_exit, stderr=stderr.inlet)
        stderr.close_inlet()

    def _record_mpirun_exit(self, attempt: Attempt, code: int, stderr: Tee) -> None:
        attempt.has_mpirun = False
        if code and not attempt.has_ended:
            log(f"the command exited with code {code}")
            attempt.record_failure(RankFailure(0, code, time.time(), stderr.tail()))
        self._context.on_change()

    async def _run_daemon(self, text: str) -> CommandResult:
        exits: asyncio.Queue[int] = asyncio.Queue()
        stderr = Tee(2)
        self._context.children.spawn(["sh", "-c", text], self._env, os.getcwd(), exits.put_nowait, stderr=stderr.inlet)
        stderr.close_inlet()
        code = await exits.get()
        return CommandResult(code, stderr.tail() if code else "")

    def _write_agent(self, name: str) -> str:
        """Write a shell script that runs the function `name` of `mpi_agents`, and return its path."""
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
    """Spread `processes` evenly. Each pod gets at least one, even if the job was resized since that was validated."""
    each, more = divmod(min(max(processes or pods * nproc, pods), pods * nproc), pods)
    return [each + (index < more) for index in range(pods)]


def format_hostfile(hosts: Sequence[str], slots: Sequence[int]) -> str:
    return "".join(f"{host} slots={count}\n" for host, count in zip(hosts, slots, strict=True))


def default_variables(session_folder: str, memory_folder: str) -> dict[str, str]:
    """Return settings that the user's own variables and flags override. The `PRTE_` ones are for Open MPI 5."""
    return {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_hwloc_base_binding_policy": "none",  # the cores that a pod sees are not all its own
        "PRTE_MCA_hwloc_default_binding_policy": "none",
        "OMPI_MCA_rmaps_base_mapping_policy": "slot",  # so that a pod's ranks have consecutive numbers
        "PRTE_MCA_rmaps_default_mapping_policy": "slot",
        "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # it needs ptrace
        "OMPI_MCA_regx": "naive",  # the default can't pack every list of host names
        # These folders are emptied for each attempt, since killed ranks leave files in them.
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
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",  # only the first pod knows the other pods' ports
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
    """Return the variables with which `init_process_group` and `Training` work as under torchrun."""
    return {name: rank_env[source] for name, source in _FROM_OPEN_MPI.items()}


_ANSWER_SECONDS = 10.0
_MAX_UNAUTHENTICATED = 64  # connections; more could use up the supervisor's file descriptors


class CommandServer:
    """The port on which a pod runs the commands of its own job's mpirun, and nobody else's.

    `key` returns the key with which a command must be signed, or an empty string while none may run.
    """

    def __init__(self, key: Callable[[], str], run: Callable[[str], Awaitable[CommandResult]]) -> None:
        self._key, self._run = key, run
        self._unauthenticated: list[asyncio.StreamWriter] = []  # the oldest first
        listener = listen_on(0)
        self.port: int = listener.getsockname()[1]
        self._server = asyncio.ensure_future(asyncio.start_server(self._serve, sock=listener, limit=MAX_MESSAGE_BYTES))

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ignored = (OSError, ValueError, asyncio.TimeoutError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*ignored):
            if (text := await self._read_signed_command(reader, writer)) is not None:
                writer.write(encode(await self._run(text)))
                await writer.drain()

    async def _read_signed_command(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str | None:
        challenge = Challenge(secrets.token_hex(16))
        writer.write(encode(challenge))
        self._unauthenticated.append(writer)
        if len(self._unauthenticated) > _MAX_UNAUTHENTICATED:
            # Drop the oldest. If the newest were refused, idle connections could keep mpirun out.
            self._unauthenticated.pop(0).close()
        try:
            command = decode(await asyncio.wait_for(reader.readline(), _ANSWER_SECONDS), SignedCommand)
        finally:
            if writer in self._unauthenticated:
                self._unauthenticated.remove(writer)
        key = self._key()
        is_signed = hmac.compare_digest(command.signature.encode(), sign(key, challenge, command.text).encode())
        return command.text if key and is_signed else None
