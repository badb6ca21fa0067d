"""The kinds of launcher that need no cluster. MPI does: see the end-to-end tests."""

import sys

import pytest

from tests.waiting import wait_for

SAYS = "echo rank=$RANK of=$WORLD_SIZE per_pod=$PET_NPROC_PER_NODE own=$OWN $1"


@pytest.mark.parametrize(
    ("kind", "lines"),
    [
        ("Torch", ["rank=2 of=4 per_pod= own=kept a b", "rank=3 of=4 per_pod= own=kept a b"]),
        ("XLA", ["rank=2 of=4 per_pod= own=kept a b", "rank=3 of=4 per_pod= own=kept a b"]),
        ("Process", ["rank=1 of=2 per_pod=2 own=kept a b"]),
    ],
)
def test_a_command_runs_as_given_once_per_rank_or_per_pod_in_each_attempt(start_pod, kind, lines):
    pod = start_pod("sh", "-c", SAYS, "sh", "a b", RTJ_LAUNCHER=kind, RTJ_NPROC_PER_NODE="2", OWN="kept")
    pod.send_desired(node_rank=1, nodes=2)

    assert [pod.train(number).failures for number in (1, 2)] == [(), ()]

    assert sorted(line for line in pod.log.splitlines() if line.startswith("rank=")) == sorted(lines * 2)


def test_under_process_the_real_torchrun_runs_and_a_stop_reaches_its_ranks(start_pod, folder):
    (folder / "train.py").write_text(
        "import os, signal, sys, torch\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(open('saved', 'w').write(agent) and 0))\n"
        "agent = open(f'/proc/{os.getppid()}/cmdline').read()\n"
        "open('training', 'w')\n"
        "signal.pause()"
    )
    pod = start_pod("torchrun", "train.py", RTJ_LAUNCHER="Process")
    pod.send_desired()
    pod.begin(1)
    wait_for((folder / "training").exists, "the rank")

    pod.amend(stop=True)

    assert pod.wait_until_ranks_end().stopping
    assert not pod.report.reaches_torchrun
    assert "torchrun" in (folder / "saved").read_text()


def test_a_rank_that_turns_out_to_call_torchrun_fails_the_job_by_name(start_pod):
    pod = start_pod("sh", "-c", "torch${RUN} train.py", RTJ_LAUNCHER="Torch", RUN="run")
    pod.send_desired()

    assert pod.train().fatal.reason == "NestedLauncher"


def test_mpi_without_mpirun_fails_the_job_by_name(start_pod, folder):
    (folder / "bin").mkdir()
    for name, target in (("python3", sys.executable), ("sh", "/bin/sh")):
        (folder / "bin" / name).symlink_to(target)
    pod = start_pod("./train", RTJ_LAUNCHER="MPI", PATH=str(folder / "bin"))
    pod.send_desired()

    pod.begin(1, hosts=("127.0.0.1",), shell_ports=(pod.report.shell_port,))

    assert "no mpirun" in pod.wait(lambda report: report.run.fatal, "the refusal").run.fatal.message
