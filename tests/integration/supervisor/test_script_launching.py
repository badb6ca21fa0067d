"""Scripts that do for themselves what torchrun usually does, and wrappers around them."""

import os
import signal
import socket

import pytest

from tests.integration.supervisor.pod import read_pid
from tests.integration.supervisor.test_ranks import COLD, SAVES_AND_EXITS_0
from tests.rig.rig import Rig
from trainer_sidecar.protocol.pod import RelaunchMode
from trainer_sidecar.supervisor.store import listen_on

SUMS = """
import os, sys, time, torch, torch.distributed as dist
def add_up(*init_method, **place):
    dist.init_process_group("gloo", *init_method, **place)
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    os.write(1, f"sum={total}\\n".encode())
    dist.barrier()
    dist.destroy_process_group()
"""
FORMS_GROUPS_IN_EVERY_WAY = """
rank = int(os.environ["RANK"])
for turn in range(4):
    time.sleep(0.1 * ((rank + turn) % 2))  # the early one would read the other's last address
    add_up()
own = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), 2, is_master=rank == 0)
add_up(store=own, rank=rank, world_size=2)
add_up(f"tcp://{os.environ['MASTER_ADDR']}:{sys.argv[1]}", rank=rank, world_size=2)
os.environ.update(MASTER_ADDR="localhost", MASTER_PORT=sys.argv[2])
add_up()
"""
OWN_COPY = """
import importlib, sys, torch
{before}
sys.path.insert(0, "ours")
copy = {fetch}
raise SystemExit(copy.CODE)
import accelerate
"""


def free_ports(count):
    listeners = [listen_on(0) for _ in range(count)]
    ports = [str(each.getsockname()[1]) for each in listeners]
    for each in listeners:
        each.close()
    return ports


@pytest.mark.parametrize("env", [{}, pytest.param(COLD, marks=pytest.mark.slow)], ids=["warm", "cold"])
def test_a_script_makes_further_groups_and_hosts_stores_of_its_own(start_pod, folder, env):
    (folder / "train.py").write_text(SUMS + FORMS_GROUPS_IN_EVERY_WAY)
    pod = start_pod("python", "train.py", *free_ports(2), RTJ_NPROC_PER_NODE="2", **env)
    pod.wait_until_ready()

    assert pod.train().failures == ()
    assert pod.log.count("sum=3") == 2 * 7


@pytest.mark.parametrize("call", ["python", "torchrun"])
def test_the_stores_port_is_kept_from_others_while_a_command_prepares(start_pod, folder, call):
    (folder / "train.py").write_text(SUMS + "add_up()")
    pod = start_pod("sh", "-c", f"echo $$ > pid; until [ -e go ]; do sleep 0.01; done; {call} train.py")
    pod.begin(1)
    read_pid(folder / "pid")

    with socket.socket() as neighbour, pytest.raises(OSError, match="in use"):
        neighbour.bind(("", pod.desired.attempt.master_port))
    (folder / "go").touch()

    pod.wait(lambda report: "sum=1" in pod.log, "the sum")


@pytest.mark.slow
@pytest.mark.parametrize("command", [["python", "train.py"], ["sh", "-c", "true; python train.py"]], ids=" ".join)
def test_a_script_that_binds_master_port_itself_gets_that_port(folder, command):
    (folder / "train.py").write_text("import os, socket\nsocket.socket().bind(('', int(os.environ['MASTER_PORT'])))")
    with Rig(folder, command, {}, replicas=1, launcher={"warmStart": False}) as rig:
        rig.wait(lambda: rig.status.is_over, "the end")

        assert (rig.status.phase, rig.status.incidents, rig.status.attempt) == ("Succeeded", [], 2), rig.log


SPAWNERS = {
    "mp.spawn": "torch.multiprocessing.spawn(work, nprocs=2)",
    "mp.spawn twice": "torch.multiprocessing.spawn(work, nprocs=2); torch.multiprocessing.spawn(work, nprocs=2)",
    "Process": "each = [torch.multiprocessing.Process(target=work, args=(n,)) for n in (0, 1)]; "
    "[one.start() for one in each]; [one.join() for one in each]",
    "torchrun": "add_up() if sys.argv[1:] else __import__('subprocess').run(['torchrun', __file__, 'go'], check=True)",
}
SPAWNS = """
def work(index):
    add_up(rank=2 * int(os.environ["RANK"]) + index, world_size=2 * int(os.environ["WORLD_SIZE"]))
if __name__ == "__main__":
"""


@pytest.mark.slow
@pytest.mark.parametrize("way", SPAWNERS)
def test_a_script_that_starts_its_own_ranks_runs_once_in_each_pod(folder, way):
    (folder / "train.py").write_text(f"{SUMS}{SPAWNS}    {SPAWNERS[way]}")
    with Rig(folder, ["python", "train.py"], {}, replicas=2, nprocPerNode=2) as rig:
        rig.wait(lambda: rig.status.is_over, "the end", timeout=200)

        assert (rig.status.phase, rig.status.incidents, rig.status.restarts_counted) == ("Succeeded", [], 0), rig.log
        assert rig.log.count("sum=") == rig.log.count("sum=10") == (8 if "twice" in way else 4)


def test_a_rank_is_distinguished_from_a_launcher_and_gets_its_own_copy_of_a_library(start_pod, folder):
    for name, code in (("site", 1), ("ours", 42)):
        (folder / name).mkdir()
        (folder / name / "accelerate.py").write_text(f"CODE = {code}")
    script = folder / "train.py"
    script.write_text("import accelerate")
    pod = start_pod("python", "train.py", PYTHONPATH=str(folder / "site"), RTJ_NPROC_PER_NODE="2")
    pod.wait_until_ready()

    def run(number, source):
        script.write_text(source)
        pod.begin(number)
        return pod.wait(lambda report: report.run.relaunch or (report.run.ranks and not report.run.alive), "it").run

    spawn = "torch.multiprocessing.start_processes({}, nprocs={}, start_method='fork')"
    assert run(1, SUMS + spawn.format("print", 2)).relaunch.mode is RelaunchMode.PER_POD
    assert (
        run(2, SUMS + spawn.format("lambda n: add_up(rank=n, world_size=3)", 3)).relaunch.mode is RelaunchMode.PER_POD
    )
    for number, helpers in enumerate(
        ["add_up();" + spawn.format("print", 2), spawn.format("lambda _: add_up()", 1)], 3
    ):
        ended = run(number, f"{SUMS}sys.path.insert(0, 'empty');{helpers}")
        assert (ended.relaunch, ended.failures, pod.report.warnings) == (None, (), ())

    joins = "torch.distributed.init_process_group('gloo')"
    late = run(5, OWN_COPY.format(before=joins, fetch="importlib.import_module('accelerate')"))
    assert (late.relaunch.mode, late.failures) == (RelaunchMode.COLD, ())
    assert "own copy of accelerate" in late.relaunch.reason


@pytest.mark.slow
def test_a_script_that_puts_its_own_library_first_gets_it_in_the_same_attempt(start_pod, folder):
    for name, code in (("site", 1), ("ours", 42)):
        (folder / name).mkdir()
        (folder / name / "accelerate.py").write_text(f"CODE = {code}")
    (folder / "train.py").write_text(OWN_COPY.format(before="", fetch="__import__('accelerate')"))
    pod = start_pod("python", "train.py", PYTHONPATH=str(folder / "site"))
    assert pod.wait_until_ready().warnings == ()

    assert [failure.exit_code for failure in pod.train().failures] == [42]


CALLS = "import subprocess, sys; sys.exit(subprocess.call({}))"
WRAPPERS = {
    "as conda run": ["python", "-c", CALLS.format("sys.argv[1:]"), "sh", "-c", 'python "$0"; exit $?', "train.py"],
    "with a command of its own": ["python", "-c", CALLS.format("'python train.py', shell=True")],
    "with a handler": [
        *("python", "-c", "import signal; signal.signal(15, print); " + CALLS.format("sys.argv[1:]")),
        *("python", "train.py"),
    ],
    "timeout": ["timeout", "600", "bash", "-c", "python train.py || exit 1"],
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_through_a_wrapper_a_stop_reaches_the_script_and_a_kill_is_reported_as_one(start_pod, folder, wrapper):
    (folder / "train.py").write_text(SAVES_AND_EXITS_0)
    pod = start_pod(*WRAPPERS[wrapper])
    pod.begin(1)
    os.kill(read_pid(folder / "pid"), signal.SIGKILL)
    assert [failure.exit_code for failure in pod.wait_until_ranks_end().failures] == [137]

    (folder / "pid").unlink()
    pod.begin(2)
    read_pid(folder / "pid")
    pod.amend(stop=True)

    assert pod.wait_until_ranks_end().failures == ()
    assert (folder / "saved").read_text() == "SIGTERM worker=None"


@pytest.mark.slow
def test_below_the_real_torchrun_a_kill_and_a_lost_peer_are_reported_as_such(start_pod, folder):
    (folder / "train.py").write_text("""
import os, time
if os.environ["RANK"] == "1":
    if os.environ["RTJ_ATTEMPT"] == "1":
        os.kill(os.getpid(), 9)
    raise RuntimeError("Connection closed by peer")
time.sleep(600)
""")
    pod = start_pod("torchrun", "train.py", RTJ_LAUNCHER="Process", RTJ_NPROC_PER_NODE="2")

    assert [(failure.rank, failure.exit_code) for failure in pod.train(1).failures] == [(1, 137)]
    [failure] = pod.train(2).failures
    assert "Connection closed by peer" in failure.log_tail.rpartition("Traceback (most recent call last)")[2]
