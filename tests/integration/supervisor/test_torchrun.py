"""Commands that reach the real torchrun."""

import dataclasses
import re
import sys
from importlib import metadata
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import is_alive, train_together
from tests.waiting import wait_for

TORCHRUN = str(Path(sys.executable).parent / "torchrun")

ALL_REDUCES = """
import os, sys
warm = "torch" in sys.modules
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
dist.destroy_process_group()
os.write(1, f"attempt={os.environ['RTJ_ATTEMPT']} sum={total} warm={warm} args={sys.argv[1:]}\\n".encode())
"""


@pytest.fixture(autouse=True)
def script(folder):
    (folder / "train.py").write_text(ALL_REDUCES)


def test_the_preamble_runs_once_and_the_rest_only_after_training(start_pod, folder):
    pod = start_pod(
        "sh",
        "-c",
        "echo before >> events; (sleep 600 & echo $! > daemon); export PYTHONPATH=/elsewhere;"
        "torchrun --nnodes=8 --nproc-per-node=2 --rdzv-endpoint=localhost:1 train.py >> events; echo between >> events;"
        "torchrun train.py second >> events; echo upload >> events",
    )
    pod.send_desired()
    assert pod.train(1).failures == ()
    assert pod.train(2).failures == ()
    assert is_alive(int((folder / "daemon").read_text()))

    pod.send_desired(attempt=None, stages_done=1, prestart=True)
    pod.wait_until_ready(stage=2)
    assert pod.train(3).failures == ()
    assert not pod.report.done
    pod.send_desired(attempt=None, stages_done=2)
    pod.wait(lambda report: report.done, "the command to end")

    events = (folder / "events").read_text()  # some releases of gloo print to it too
    assert re.findall(r"before|between|upload|attempt=.*\]", events) == [
        "before",
        *["attempt=1 sum=1 warm=True args=[]"] * 2,
        *["attempt=2 sum=1 warm=True args=[]"] * 2,
        "between",
        "attempt=3 sum=0 warm=True args=['second']",
        "upload",
    ]


def test_commands_as_people_write_them_form_one_group_and_again_after_a_crash(start_pod, folder):
    commands = [
        ("torchrun", "train.py"),
        (TORCHRUN, "--standalone", "--run-path", "train.py"),
        ("python", "-m", "torch.distributed.run", "--no-python", "sh", "-c", "python train.py"),
        ("python", "-m", "torch.distributed.launch", "train.py"),
        ("python", "-m", "train"),
        (
            "accelerate",
            "launch",
            "--multi_gpu",
            "--num_processes=2",
            "--num_machines=2",
            "--machine_rank=0",
            "train.py",
        ),
        ("sh", "-c", "pip --version && cd / && cd - && export PYTHONPATH=$PWD && torchrun train.py"),
    ]
    (folder / "train.py").write_text(f"{ALL_REDUCES}os.environ['RTJ_ATTEMPT'] == '1' and os.abort()")
    pods = [start_pod(*command) for command in commands]
    for node_rank, pod in enumerate(pods):
        pod.send_desired(node_rank=node_rank, nodes=len(pods), prestart=True)
    assert [pod.wait_until_ready().reaches_torchrun for pod in pods] == [True] * 4 + [False] + [True] * 2

    assert [len(run.failures) for run in train_together(pods, 1)] == [1] * 7
    assert [run.failures for run in train_together(pods, 2)] == [()] * 7

    results = [re.search(r"attempt=2 sum=21 warm=(\w+) args=(.*)", pod.log).groups() for pod in pods]
    warm = ("True", "[]")
    assert results == [warm, warm, ("False", "[]"), ("True", "['--local-rank=0']"), warm, warm, warm]


def test_the_jobs_own_size_and_rendezvous_win(start_pod):
    flags = ("--nnodes=$(WORLD_SIZE)", "--node_rank=$(RANK)"), ("--nnodes=8", "--rdzv-endpoint=localhost:1")
    pods = [start_pod("torchrun", *each, "train.py", RTJ_NPROC_PER_NODE="2") for each in flags]
    for node_rank, pod in enumerate(pods):
        pod.send_desired(node_rank=node_rank, nodes=2)
    for pod in pods:
        pod.wait_until_ready()

    assert [run.failures for run in train_together(pods, 1)] == [(), ()]

    assert [pod.log.count("sum=6") for pod in pods] == [2, 2]


@pytest.mark.parametrize(
    ("call", "imports"),
    [
        ("torchrun --nproc_per_node 1 train.py", 1),
        ("python -m torch.distributed.run -m train", 1),
        ("torchrun --tee=3 train.py", 2),
        ("python wrapper/torchrun train.py", 2),
    ],
)
def test_each_call_is_taken_over_and_only_an_uncommon_one_imports_torch_itself(start_pod, folder, call, imports):
    (folder / "wrapper").mkdir()
    (folder / "wrapper/torchrun").write_text("from torch.distributed.run import main\nprint('wrapped')\nmain()")
    pod = start_pod("sh", "-c", f"PYTHONPROFILEIMPORTTIME=1 {call}")
    pod.send_desired(prestart=True)
    pod.wait_until_ready()

    assert pod.train(1).failures == ()

    assert "attempt=1 sum=0 warm=True args=[]" in pod.log
    assert len(re.findall(r"\| +torch\._C$", pod.log, re.MULTILINE)) == imports


def test_ranks_wait_until_every_pod_has_reached_torchrun(start_pod):
    pod = start_pod("sh", "-c", "torchrun train.py", RTJ_WARM_START="false")
    pod.send_desired()
    pod.begin(1, may_start=False)

    assert pod.wait(lambda report: report.reaches_torchrun, "the call").run.started_at is None

    pod.amend(may_start=True)
    assert pod.wait_until_ranks_end().failures == ()


def test_a_replacement_skips_finished_training_and_a_failed_upload_fails_the_pod(start_pod):
    pod = start_pod("sh", "-c", "torchrun train.py && echo no bucket >&2 && exit 9")

    pod.send_desired(prestart=True, stages_done=1)

    assert pod.exit_code() == 9
    wait_for(lambda: "no bucket" in pod.log, "the command's last output")
    assert "sum=" not in pod.log


def test_the_stores_address_in_the_scripts_arguments_follows_the_attempt(start_pod):
    command = "torchrun train.py tcp://$MASTER_ADDR:$MASTER_PORT --port $MASTER_PORT --steps 29586"
    pod = start_pod("sh", "-c", command, RTJ_WARM_START="false")
    pod.send_desired(prestart=True)
    port = pod.wait_until_ready().store_port

    assert pod.train().failures == ()

    assert f"args=['tcp://127.0.0.1:{port}', '--port', '{port}', '--steps', '29586']" in pod.log


def test_sigterm_lets_the_upload_finish(start_pod, folder):
    pod = start_pod("sh", "-c", "torchrun train.py; touch uploading; until [ -e go ]; do sleep 0.05; done; touch up")
    pod.send_desired(prestart=True, stages_done=1)
    wait_for((folder / "uploading").exists, "the upload")

    pod.process.terminate()
    pod.wait(lambda report: report.leaving, "the notice")
    (folder / "go").touch()

    assert pod.exit_code() == 0
    assert (folder / "up").exists()


@pytest.mark.parametrize(
    ("ending", "events"),
    [("echo upload", ["before", "upload"]), ("echo upload by $RANK", ["before", "before", "upload by 0"])],
)
def test_a_promoted_spare_runs_its_command_again_only_if_that_uses_its_rank(start_pod, folder, ending, events):
    command = f"echo before >> events; torchrun --node_rank $RANK --nnodes=$WORLD_SIZE train.py; {ending} >> events"
    pod = start_pod("sh", "-c", command, RTJ_WARM_START="false")
    pod.send_desired(prestart=True, node_rank=3, nodes=3)
    pod.wait(lambda report: report.reaches_torchrun and report.ready_stage, "the call of torchrun")

    pod.desired = dataclasses.replace(pod.desired, node_rank=0, nodes=1)
    assert pod.train().failures == ()
    pod.send_desired(attempt=None, stages_done=1)
    pod.wait(lambda report: report.done, "the command to end")

    assert (folder / "events").read_text().splitlines() == events
    assert "attempt=1 sum=0" in pod.log


@pytest.mark.skipif(metadata.version("torch").startswith(("2.8.", "2.9.")), reason="their torchrun lacks the option")
@pytest.mark.parametrize(("env", "gpus"), [({}, "01"), ({"CUDA_VISIBLE_DEVICES": "5, 3"}, "53")])
def test_with_a_virtual_local_rank_each_rank_sees_its_own_gpu_alone(start_pod, folder, env, gpus):
    (folder / "train.py").write_text(
        "from os import environ as e\nopen(e['RANK'], 'w').write(e['LOCAL_RANK'] + e['CUDA_VISIBLE_DEVICES'])"
    )
    pod = start_pod("torchrun", "--nproc-per-node=2", "--virtual-local-rank", "train.py", **env)
    pod.send_desired()
    pod.wait_until_ready()

    assert pod.train().failures == ()
    assert [(folder / rank).read_text() for rank in "01"] == [f"0{gpu}" for gpu in gpus]


def test_a_sitecustomize_that_runs_rtjs_a_second_time_does_not_break_the_takeover(start_pod, folder):
    """Tracing agents leave the path and import the next sitecustomize, which is then rtj's again."""
    (folder / "agent").mkdir()
    (folder / "agent/sitecustomize.py").write_text(
        "import os, sys\n"
        "sys.path.remove(os.path.dirname(__file__))\n"
        "del sys.modules['sitecustomize']\n"
        "import sitecustomize"
    )
    pod = start_pod("sh", "-c", "torchrun --tee=3 train.py", PYTHONPATH=str(folder / "agent"))
    pod.send_desired()

    assert pod.train().failures == ()
    assert "attempt=1 sum=0 warm=True" in pod.log
