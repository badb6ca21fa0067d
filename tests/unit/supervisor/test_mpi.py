import asyncio
import re

import pytest

from trainer_sidecar.protocol.launching import MPIRUN
from trainer_sidecar.protocol.wire import decode, encode
from trainer_sidecar.supervisor.command_line import calls_program
from trainer_sidecar.supervisor.launchers import mpi, mpi_agents
from trainer_sidecar.supervisor.launchers.mpi import CommandServer
from trainer_sidecar.supervisor.launchers.mpi_agents import Challenge, CommandResult, SignedCommand, sign


@pytest.mark.parametrize(
    ("processes", "slots"), [(None, [4, 4, 4]), (7, [3, 2, 2]), (2, [1, 1, 1]), (99, [4, 4, 4])], ids=str
)
def test_processes_are_spread_evenly(processes, slots):
    assert mpi.slots_per_pod(3, 4, processes) == slots


def test_only_flags_that_set_a_variable_reach_the_fork_server():
    assert mpi.exported_variables(["-x", "A=b=c", "-x", "PATH", "--mca", "d=e"]) == {"A": "b=c"}


@pytest.mark.parametrize(
    ("command", "calls"),
    [
        (["/usr/bin/mpirun", "train"], True),
        (["sh", "-c", "cd /app && mpiexec train"], True),
        (["bash", "launch.sh"], True),
        (["sh", "-c", "python train.py # not with mpirun"], False),
        (["python", "mpirun_test.py", "--log=/mpirun/log"], False),
    ],
)
def test_a_call_of_mpirun_is_found_in_the_command_and_its_scripts(command, calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "launch.sh").write_text("exec mpirun train")

    assert calls_program(command, MPIRUN) == calls
    assert not calls_program(command, re.compile("torchrun"))


@pytest.mark.parametrize(
    ("key", "answer", "runs"),
    [
        ("key", lambda challenge: SignedCommand("orted", sign("key", challenge, "orted")), True),
        ("key", lambda challenge: SignedCommand("orted", sign("another job's", challenge, "orted")), False),
        ("key", lambda challenge: SignedCommand("other", sign("key", challenge, "orted")), False),
        ("key", lambda challenge: SignedCommand("orted", sign("key", Challenge("earlier"), "orted")), False),
        ("", lambda challenge: SignedCommand("orted", sign("", challenge, "orted")), False),
        ("key", lambda challenge: challenge, False),
    ],
    ids=["signed", "wrong key", "changed", "replayed", "between attempts", "no command"],
)
def test_the_command_server_runs_only_what_its_own_attempt_has_signed(key, answer, runs):
    ran = []

    async def run(text):
        ran.append(text)
        return CommandResult(0, "")

    async def ask():
        reader, writer = await asyncio.open_connection("127.0.0.1", CommandServer(lambda: key, run).port)
        writer.write(encode(answer(decode(await reader.readline(), Challenge))))
        reply = await reader.read()
        writer.close()
        return reply

    assert (bool(asyncio.run(ask())), ran) == (runs, ["orted"] * runs)


def test_idle_connections_do_not_keep_mpirun_out():
    async def run(text):
        return CommandResult(7, "")

    async def ask():
        port = CommandServer(lambda: "key", run).port
        silent = [await asyncio.open_connection("127.0.0.1", port) for _ in range(70)]
        assert all([await reader.readline() for reader, _ in silent])
        result = await asyncio.to_thread(mpi_agents.run_remotely, "127.0.0.1", port, "key", "orted")
        assert await silent[0][0].read() == b""
        for _, writer in silent:
            writer.close()
        return result

    assert asyncio.run(ask()) == CommandResult(7, "")
