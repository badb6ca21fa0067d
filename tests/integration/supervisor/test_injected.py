"""The supervisor of a pod that another controller runs."""

import signal
import subprocess
import sys

import pytest

from rtj.manifests.injection import inject
from rtj.manifests.sidecar import SidecarConfig
from tests.waiting import wait_for
from trainer_sidecar.sidecar.install import install

TRAINS = """
import time, torch
from trainer_sidecar import Training
with Training({"model": torch.nn.Linear(1, 1)}, path="checkpoints") as training:
    for _ in training.batches(10**9):
        open("training", "w")
        time.sleep(0.01)
"""


@pytest.fixture
def run_injected(folder):
    """There is no sidecar to talk to, and so no operator."""
    install(folder)
    processes = []

    def run(*command, path=f"{sys.prefix}/bin:/usr/bin:/bin"):
        pod = {"metadata": {}, "spec": {"containers": [{"name": "main", "command": list(command)}]}}
        [trainer] = inject(pod, SidecarConfig("i", "u", "c"))[0]["spec"]["containers"]
        words = [word.replace("/rtj/", f"{folder}/") for word in trainer["command"]]
        env = {"PATH": path, **{each["name"]: each["value"] for each in trainer["env"]}}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        processes.append(subprocess.Popen(words, env=env, cwd=folder, text=True, **pipes))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.parametrize(
    "command",
    [
        ("sh", "-c", 'read line; echo "$line $1"; echo err >&2; exit 7', "sh", "a  b"),
        ("python", "-c", "import sys; print(input(), sys.argv[1]); print('err', file=sys.stderr); exit(7)", "a  b"),
    ],
    ids=["shell", "python"],
)
def test_the_command_keeps_its_arguments_streams_and_exit_code(run_injected, command):
    process = run_injected(*command)

    assert (*process.communicate("in\n", timeout=60), process.returncode) == ("in a  b\n", "err\n", 7)


def test_an_image_without_python_runs_its_command_unwatched(run_injected, folder):
    (folder / "sh").symlink_to("/bin/sh")
    process = run_injected(f"{folder}/sh", "-c", "echo ran", path="/nowhere")

    output, errors = process.communicate(timeout=60)

    assert (output, process.returncode) == ("ran\n", 0)
    assert "runs unwatched" in errors


def test_other_signals_are_passed_on(run_injected):
    process = run_injected("sh", "-c", "trap 'exit 9' USR1; echo ready; while :; do sleep 0.05; done")
    assert process.stdout.readline() == "ready\n"

    process.send_signal(signal.SIGUSR1)

    assert process.wait(timeout=60) == 9


def test_sigterm_reaches_a_rank_below_a_shell_which_does_not_go_on_as_if_finished(run_injected, folder):
    (folder / "train.py").write_text(TRAINS)
    process = run_injected("sh", "-c", "python train.py && touch uploaded")
    wait_for((folder / "training").exists, "a step")

    process.terminate()

    assert process.wait(timeout=60) != 0
    assert list(folder.glob("checkpoints/*/manifest.json"))
    assert not (folder / "uploaded").exists()
