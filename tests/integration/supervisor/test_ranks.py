"""Starting, ending and signalling ranks. They start cold here, and only the test with `Training` needs torch."""

import os
import signal
import sys

import pytest

from tests.integration.supervisor.pod import is_alive, read_pid
from tests.waiting import wait_for
from trainer_sidecar.protocol.pod import CheckpointConfig

COLD = {"RTJ_WARM_START": "false"}

SAVES_AND_EXITS_0 = """
import os, pathlib, signal, subprocess, sys, time
worker = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
def save(number, frame):
    pathlib.Path("saved").write_text(f"{signal.Signals(number).name} worker={worker.poll()}")
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
signal.signal(signal.SIGUSR1, save)
pathlib.Path("pid").write_text(str(os.getpid()))
while True:  # Python handles a signal that comes just before a sleep only after it
    time.sleep(0.05)
"""


def test_ranks_get_torchruns_environment(start_pod, folder):
    (folder / "train.py").write_text("import os, sys\nopen('env' + sys.argv[1], 'w').write(repr(dict(os.environ)))")
    pod = start_pod("python", "train.py", "$(RANK)", RTJ_NPROC_PER_NODE="2", NCCL_DEBUG="INFO", OUT="r$(RANK)", **COLD)
    pod.send_desired(node_rank=1, nodes=3, checkpointing=CheckpointConfig("/ckpt", 90.0, 5))

    assert pod.train(4).failures == ()

    env = eval((folder / "env3").read_text())
    expected = {
        "RANK": "3",
        "LOCAL_RANK": "1",
        "GROUP_RANK": "1",
        "ROLE_RANK": "3",
        "ROLE_NAME": "default",
        "WORLD_SIZE": "6",
        "LOCAL_WORLD_SIZE": "2",
        "GROUP_WORLD_SIZE": "3",
        "ROLE_WORLD_SIZE": "6",
        "MASTER_ADDR": "127.0.0.1",
        "TORCHELASTIC_RESTART_COUNT": "3",
        "TORCHELASTIC_RUN_ID": "job",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "OMP_NUM_THREADS": "1",
        "NCCL_DEBUG": "INFO",
        "OUT": "r3",
        "RTJ_CHECKPOINT_PATH": "/ckpt",
        "RTJ_CHECKPOINT_KEEP": "5",
    }
    assert {name: env[name] for name in expected} == expected
    assert (folder / "env2").exists()


def test_a_failure_is_reported_with_its_code_and_traceback(start_pod, folder):
    (folder / "train.py").write_text("import sys\nprint('x' * 99999, file=sys.stderr)\nraise ValueError('bad batch')")
    pod = start_pod("python", "train.py", **COLD)

    [failure] = pod.train().failures

    assert (failure.rank, failure.exit_code) == (0, 1)
    assert failure.log_tail.endswith("ValueError: bad batch\n")
    wait_for(lambda: "ValueError: bad batch" in pod.log, "the traceback in the pod's log")
    pod.send_desired(attempt=None, leave=True)
    assert pod.exit_code() == 1


def test_a_missing_program_fails_as_in_a_shell(start_pod):
    pod = start_pod("no-such-program")
    pod.send_desired()

    [failure] = pod.train().failures

    assert failure.exit_code == 127
    assert "no-such-program" in failure.log_tail


def test_a_new_attempt_starts_only_when_all_of_the_old_one_is_dead(start_pod, folder):
    (folder / "train.py").write_text("""
import os, pathlib, signal, subprocess, time
if os.environ["RTJ_ATTEMPT"] == "2":
    raise SystemExit(sum(os.path.exists(f"/proc/{pid}/cwd") for pid in pathlib.Path("pids").read_text().split()))
signal.signal(signal.SIGTERM, signal.SIG_IGN)
escaped = subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("pids").write_text(f"{os.getpid()} {escaped.pid}")
time.sleep(600)
""")
    pod = start_pod("python", "train.py", **COLD)
    first_port = pod.report.store_port
    pod.begin(1)
    wait_for(lambda: (folder / "pids").exists() and (folder / "pids").read_text(), "the first rank")
    assert pod.report.store_port != first_port

    assert pod.train(2).failures == ()


@pytest.mark.parametrize("command", [("python", "train.py"), ("sh", "-c", "python train.py | cat; true")])
@pytest.mark.parametrize("stop_signal", ["SIGTERM", "SIGUSR1"])
def test_a_stop_reaches_the_script_and_not_its_workers(start_pod, folder, command, stop_signal):
    (folder / "train.py").write_text(SAVES_AND_EXITS_0)
    pod = start_pod(*command, **COLD)
    pod.send_desired(stop_signal=stop_signal)
    pod.begin(1)
    read_pid(folder / "pid")

    pod.amend(stop=True)

    run = pod.wait_until_ranks_end()
    assert (run.stopping, run.signalled_rank) == (True, None)
    assert (folder / "saved").read_text() == f"{stop_signal} worker=None"


def test_an_exit_0_after_a_signal_straight_to_the_rank_is_a_stop(start_pod, folder):
    (folder / "train.py").write_text(SAVES_AND_EXITS_0)
    pod = start_pod("python", "train.py", **COLD)
    pod.begin(1)

    os.kill(read_pid(folder / "pid"), signal.SIGTERM)

    run = pod.wait_until_ranks_end()
    assert (run.stopping, run.signalled_rank, run.failures) == (True, 0, ())


def test_sigterm_stops_the_ranks_without_a_desired_state_from_the_operator(start_pod, folder):
    (folder / "train.py").write_text(SAVES_AND_EXITS_0)
    pod = start_pod("python", "train.py", **COLD)
    pod.begin(1)
    rank = read_pid(folder / "pid")

    pod.process.terminate()

    assert pod.exit_code() == 143
    assert (folder / "saved").read_text() == "SIGTERM worker=None"
    assert not is_alive(rank)


def test_sigterm_is_held_while_the_operator_wants_training_to_go_on(start_pod, folder):
    (folder / "train.py").write_text(SAVES_AND_EXITS_0)
    pod = start_pod("python", "train.py", **COLD)
    pod.send_desired(hold_seconds=600)
    pod.begin(1)
    read_pid(folder / "pid")

    pod.process.terminate()

    assert not pod.wait(lambda report: report.leaving, "the notice").run.stopping
    pod.amend(stop=True)
    assert pod.exit_code() == 143
    assert (folder / "saved").exists()


def test_the_images_own_pythonpath_and_sitecustomize_keep_working(start_pod, folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("MARK = 'theirs'")
    (folder / "site/helper.py").write_text("")
    (folder / "train.py").write_text("import helper, sitecustomize\nassert sitecustomize.MARK == 'theirs'")
    pod = start_pod("python", "train.py", PYTHONPATH=str(folder / "site"), **COLD)

    assert pod.train().failures == ()


def test_a_command_without_torchrun_is_run_again_for_each_attempt(start_pod, folder):
    pod = start_pod("sh", "-c", "echo $RTJ_ATTEMPT $(RANK)/$(WORLD_SIZE) $PET_NNODES >> runs")
    pod.send_desired(node_rank=1, nodes=2)
    pod.train(1)
    pod.send_desired(nodes=3)
    pod.train(2)

    assert (folder / "runs").read_text() == "1 1/2 2\n2 1/3 3\n"
    pod.send_desired(attempt=None, stages_done=1, leave=True)
    assert pod.exit_code() == 0


def test_a_shell_can_not_hide_a_crash_in_training(start_pod, folder):
    (folder / "train.py").write_text("""
import os
from trainer_sidecar import Training
with Training(state={}) as training:
    for step in training.batches(steps=3):
        assert os.environ["RTJ_ATTEMPT"] == "2", "bad batch"
""")
    pod = start_pod("sh", "-c", "python train.py | cat")
    pod.send_desired()

    [failure] = pod.train(1).failures
    assert "bad batch" in failure.log_tail
    run = pod.train(2)
    assert (run.failures, run.progress.latest.step) == ((), 3)


def test_the_port_of_an_attempt_that_the_pod_never_saw_is_not_offered_again(start_pod):
    pod = start_pod("true")
    port = pod.report.store_port

    pod.send_desired(last_store_port=port)

    assert pod.wait(lambda report: report.store_port != port, "another port").run is None


def test_a_python_that_is_too_old_is_skipped(start_pod, folder):
    (folder / "old").mkdir()
    (folder / "old/python3").symlink_to("/bin/false")
    pod = start_pod("true", PATH=os.pathsep.join([str(folder / "old"), os.path.dirname(sys.executable), os.defpath]))

    assert pod.train().failures == ()
