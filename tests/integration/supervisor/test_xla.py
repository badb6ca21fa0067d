"""Real torch-xla on PJRT's CPU devices. It needs an environment of its own, which `make test-xla` installs."""

import os
import re
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import read_pid

PYTHON = os.environ.get("RTJ_TEST_XLA_PYTHON")
EXAMPLE = Path(__file__).parents[3] / "examples/launchers/xla_train.py"
ON_CPUS = {"RTJ_LAUNCHER": "XLA", "PJRT_DEVICE": "CPU"}

pytestmark = pytest.mark.skipif(not PYTHON, reason="needs `make test-xla`")

RESUMES = """
import os, signal, torch, torch_xla
signals = []
signal.signal(signal.SIGTERM, lambda *_: signals.append(1))
weight = torch.load("saved").to(torch_xla.device()) if os.path.exists("saved") else torch.zeros((), device="xla")
os.write(1, f"from {weight.item():.0f} on {weight.device.type}\\n".encode())
while not signals:
    weight += 1
    torch_xla.sync()
    open(f"training-{os.environ['RTJ_ATTEMPT']}", "w").write(str(os.getpid()))
torch.save(weight.cpu(), "saved")
os.write(1, f"saved {weight.item():.0f}\\n".encode())
"""


def test_the_example_trains_in_each_rank(start_pod):
    """Each does so alone: PJRT joins no CPU processes."""
    pod = start_pod(PYTHON, str(EXAMPLE), RTJ_NPROC_PER_NODE="2", **ON_CPUS)
    pod.send_desired()
    pod.wait_until_ready()

    assert pod.train().failures == ()

    losses = re.findall(r"CPU device 0 of 1: loss (\d\.\d+)", pod.log)
    assert [float(loss) < 0.01 for loss in losses] == [True, True]


def test_it_saves_on_a_stop_and_resumes_also_after_a_kill(start_pod, folder):
    (folder / "train.py").write_text(RESUMES)
    pod = start_pod(PYTHON, "train.py", **ON_CPUS)
    pod.send_desired()
    pod.wait_until_ready()

    def begin(number):
        pod.begin(number)
        return read_pid(folder / f"training-{number}")

    begin(1)
    pod.amend(stop=True)
    assert pod.wait_until_ranks_end().failures == ()
    os.kill(begin(2), 9)
    assert [each.exit_code for each in pod.wait_until_ranks_end().failures] == [137]
    begin(3)

    saved = re.search(r"saved (\d+)", pod.log)[1]
    assert re.findall(r"from (\d+) on xla", pod.log) == ["0", saved, saved]
