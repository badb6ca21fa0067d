"""Commands that choose a checkpoint and then call torchrun, under the real policy."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import is_alive, read_pid
from tests.rig.rig import Rig
from tests.waiting import wait_for
from trainer_sidecar.protocol.pod import RelaunchMode

COLD = {"RTJ_WARM_START": "false"}

CHOOSES = """
echo ran >> runs
newest=$(ls saved/*.pt 2>/dev/null | tail -1)
torchrun --nnodes $WORLD_SIZE --node_rank $RANK train.py $newest
"""
# Rank 0 saves without a pause, so any two listings of the folder differ while it lives.
SAVES = """
import itertools, os, pathlib, sys, time
rank, attempt = os.environ["RANK"], os.environ["RTJ_ATTEMPT"]
first = int(pathlib.Path(sys.argv[1]).read_text()) if sys.argv[1:] else 0
pathlib.Path(f"pid-{attempt}-{rank}").write_text(str(os.getpid()))
pathlib.Path(f"first-{attempt}-{rank}").write_text(f"{first} {'torch' in sys.modules}")
for step in itertools.count(first + 1):
    time.sleep(0.02)
    if rank == "0":
        pathlib.Path("partial").write_text(str(step))
        os.rename("partial", f"saved/{step:06}.pt")
"""


def first_checkpoints(rig, attempt):
    """Wait until both ranks have begun and a few steps are saved. Return what each began with."""
    paths = [rig.folder / f"first-{attempt}-{rank}" for rank in (0, 1)]
    rig.wait(lambda: all(path.exists() and path.read_text() for path in paths), f"attempt {attempt}")
    words = [path.read_text().split() for path in paths]
    rig.wait(lambda: newest(rig) > int(words[0][0]) + 2, "some steps")
    return [(int(step), warm == "True") for step, warm in words]


def newest(rig):
    return len(list(rig.folder.glob("saved/*.pt")))


@pytest.mark.parametrize("warm", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_pod_resumes_from_the_newest_checkpoint_after_a_kill_and_a_move_to_a_spare(folder, warm):
    (folder / "saved").mkdir()
    (folder / "resume.sh").write_text(CHOOSES)
    (folder / "train.py").write_text(SAVES)
    with Rig(folder, ["sh", "resume.sh"], {}, replicas=2, spares=1, launcher={"warmStart": warm}) as rig:
        assert first_checkpoints(rig, 1) == [(0, warm)] * 2
        rig.wait(lambda: rig.status.spares == 1, "the spare")
        assert len((folder / "runs").read_text().split()) == 3

        saved = newest(rig)
        os.kill(read_pid(folder / "pid-1-1"), signal.SIGKILL)
        one, other = first_checkpoints(rig, 2)
        assert one == other and one[0] >= saved and one[1] == warm

        saved = newest(rig)
        rig.preempt(1)
        one, other = first_checkpoints(rig, 3)
        assert one == other and one[0] >= saved and one[1] == warm

        assert "CommandsDisagree" not in rig.log
        assert "fork server" not in rig.log


@pytest.mark.slow
def test_a_command_that_works_only_once_in_a_pod_gets_a_new_pod_at_no_cost(folder):
    (folder / "saved").mkdir()
    (folder / "resume.sh").write_text(f"mkdir $RTJ_SUPERVISOR_SOCKET.clone || exit 128\n{CHOOSES}")
    (folder / "train.py").write_text(SAVES)
    with Rig(folder, ["sh", "resume.sh"], {}, replicas=2, launcher={"warmStart": False}) as rig:
        first_checkpoints(rig, 1)
        saved = newest(rig)
        os.kill(read_pid(folder / "pid-1-1"), signal.SIGKILL)

        again = rig.wait(lambda: [each for each in folder.glob("first-*-1") if each.name != "first-1-1"], "ranks")
        one, other = first_checkpoints(rig, int(again[0].name.split("-")[1]))
        assert one == other and one[0] >= saved
        assert (len(rig.nodes), len(rig.status.incidents), rig.status.restarts_counted) == (4, 1, 1)


def call_again(pod, number):
    pod.send_desired(round=number)
    pod.begin(number, may_start=False)
    return pod.wait(lambda report: report.call and report.call.round == number and report.ready_stage, "the call").call


def run_ranks(pod):
    pod.send_desired(round=0)
    pod.amend(may_start=True)
    return pod.wait_until_ranks_end()


def test_the_fork_server_stays_for_as_long_as_it_is_like_a_fresh_process(start_pod, folder):
    (folder / "site").mkdir()
    (folder / "site/accelerate.py").write_text("VERSION = 1")
    (folder / "train.py").write_text(
        "import os, resource, sys\nimport accelerate\n"
        "seen = [*sys.argv[1:], *map(os.environ.get, ('RESUME', 'FIRST')), accelerate.VERSION]\n"
        "print('saw', os.getppid(), *seen, resource.getrlimit(resource.RLIMIT_NOFILE)[0], oct(os.umask(0)))"
    )
    (folder / "now.sh").write_text("export FIRST=yes; set a")
    command = "ulimit -Sn 321; umask 027; . ./now.sh; setsid sleep 600 & echo $! >> daemons; torchrun train.py $@"
    pod = start_pod("sh", "-c", command, PYTHONPATH=str(folder / "site"))
    call_again(pod, 1)
    run_ranks(pod)

    (folder / "now.sh").write_text("export RESUME=7; set b c")
    assert call_again(pod, 2).found == ("7",)
    run_ranks(pod)

    (servers, seen) = zip(*re.findall(r"saw (\d+) (.*)", pod.log), strict=True)
    assert seen == ("a None yes 1 321 0o27", "b c 7 None 1 321 0o27")
    assert servers[0] == servers[1]
    assert [is_alive(int(pid)) for pid in (folder / "daemons").read_text().split()] == [False, True]

    (folder / "site/accelerate.py").write_text("VERSION = 22")
    pod.send_desired(round=3)
    pod.begin(3, may_start=False)
    pod.wait(lambda report: "accelerate.py has changed" in pod.log and not is_alive(int(servers[0])), "another server")


def test_a_second_stage_runs_again_past_the_first(start_pod, folder):
    (folder / "train.py").write_text("import sys\nprint(sys.argv[1], file=open('story', 'a'))")
    command = "torchrun train.py one; echo between >> story; torchrun train.py two"
    pod = start_pod("sh", "-c", command, **COLD)
    call_again(pod, 1)
    run_ranks(pod)
    pod.send_desired(attempt=None, stages_done=1, round=2)
    pod.wait_until_ready(stage=2)

    for number in (2, 3):
        call_again(pod, number)
        run_ranks(pod)

    assert (folder / "story").read_text().split() == ["one", "between", "two", "between", "two"]


def test_a_skipped_call_does_not_make_a_command_that_ran_beside_the_ranks_up_to_date(start_pod, folder):
    command = "touch looked; until [ -e go ]; do sleep 0.02; done; torchrun one.py; torchrun two.py"
    pod = start_pod("sh", "-c", command, **COLD)
    port = pod.report.store_port
    pod.send_desired(prestart=True, stages_done=1, round=0)
    wait_for((folder / "looked").exists, "the command")
    pod.send_desired(round=5, last_store_port=port)
    pod.wait(lambda report: report.store_port != port, "the desired state to arrive")

    (folder / "go").touch()

    assert pod.wait_until_ready(stage=2).call.round == 0


@pytest.mark.parametrize("code", [0, pytest.param(128, marks=pytest.mark.slow)])
def test_a_command_that_does_not_reach_torchrun_a_second_time_asks_for_a_new_pod(start_pod, folder, code):
    pod = start_pod("sh", "-c", f"mkdir clone || exit {code}; torchrun train.py", **COLD)
    call_again(pod, 1)

    pod.send_desired(round=2)

    report = pod.wait(lambda report: report.run.relaunch, "the request")
    assert (report.run.relaunch.mode, report.done, report.ready_stage) == (RelaunchMode.NEW_POD, False, None)
    pod.send_desired(attempt=None)
    assert pod.exit_code() == (code or 1)


def test_no_command_runs_while_old_ranks_may_write(start_pod, folder):
    pod = start_pod("sh", "-c", "touch ran")
    pod.begin(1, waits_for_old_ranks=True)
    assert pod.report.run.started_at is None

    pod.amend(waits_for_old_ranks=False)

    assert pod.wait_until_ranks_end().failures == ()
    assert (folder / "ran").exists()


def test_a_changed_rank_that_a_shell_script_uses_reruns_the_command(start_pod, folder):
    (folder / "train.py").touch()
    (folder / "run.sh").write_text("torchrun train.py; echo $RANK > uploader")
    pod = start_pod("sh", "run.sh", **COLD)
    pod.send_desired(prestart=True, node_rank=3)
    pod.wait(lambda report: report.call, "the call")

    pod.send_desired(node_rank=0)
    pod.train()
    pod.send_desired(attempt=None, stages_done=1)

    pod.wait(lambda report: report.done, "the command to end")
    assert (folder / "uploader").read_text() == "0\n"


@pytest.mark.slow
def test_ranks_are_bound_to_the_cpus_that_torchrun_chooses(start_pod, folder):
    """Without a GPU, torch can't choose, so a wrapper of torchrun stands in for its map of the machine."""
    binding = pytest.importorskip("torch.numa.binding")
    assert callable(binding._get_logical_cpus_to_bind_to)
    cpus = sorted(os.sched_getaffinity(0))
    (folder / "launch").write_text(
        f"#!{Path(sys.executable)}\nfrom torch.distributed.run import main\nfrom torch.numa import binding\n"
        f"binding._get_logical_cpus_to_bind_to = lambda gpu_index, numa_options: {{{cpus}[-gpu_index]}}\nmain()"
    )
    (folder / "launch").chmod(0o755)
    (folder / "train.py").write_text("import os\nprint(*os.sched_getaffinity(0), file=open(os.environ['RANK'], 'w'))")
    pod = start_pod("./launch", "--numa-binding=node", "--nproc-per-node=2", "train.py")
    pod.send_desired(prestart=True)
    pod.wait_until_ready()

    assert pod.train().failures == ()
    assert [int((folder / rank).read_text()) for rank in "01"] == [cpus[0], cpus[-1]]


TRAINS_FOR_EVER = """
import os, time, torch, torch.distributed as dist
from trainer_sidecar import Training
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
with Training({"model": model, "optimizer": optimizer}) as training:
    for _ in training.batches(10**9):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        time.sleep(0.02)
"""


@pytest.mark.parametrize(
    ("victim", "exit_code"), [("shell", 128 + signal.SIGKILL), pytest.param("torchrun", 1, marks=pytest.mark.slow)]
)
def test_a_lone_pod_whose_command_dies_above_its_ranks_keeps_their_last_snapshot(folder, victim, exit_code):
    (folder / "train.py").write_text(TRAINS_FOR_EVER)
    command = ["sh", "-c", "echo $$ > shell; torchrun train.py & echo $! > torchrun; wait; sleep 60"]
    checkpoint = {"path": str(folder / "checkpoints"), "interval": "1h", "snapshots": {"overhead": 1}}
    with Rig(folder, command, {}, replicas=1, nprocPerNode=2, checkpoint=checkpoint) as rig:
        rig.wait(lambda: sum(copy.header.snapshot_id.step >= 10 for copy in rig.snapshots()) == 4, "snapshots", 0)
        first = rig.node(0).supervisor

        os.kill(read_pid(folder / victim), signal.SIGKILL)
        rig.wait(lambda: rig.status.attempt == 2 and rig.step, "a step of the next attempt", 1)

        assert rig.run.progress.resumed_step >= 10, rig.log
        assert (len(rig.nodes), first.exit_code(), len(rig.status.incidents)) == (2, exit_code, 1), rig.log
        assert all(report.run.alive for report in first.reports if report.run and report.run.progress)
