"""Whole scripts, most in interpreters that start and shut down as real ones do."""

import contextlib
import io
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from tests.integration.training.ranks import PATIENCE, succeed
from tests.waiting import wait_for
from trainer_sidecar.checkpoint import newest_checkpoint

SCRIPT = Path(__file__).with_name("launched.py")
EXAMPLE = Path(__file__).parents[3] / "examples/gpt/train.py"


def torchrun(*arguments):
    on_a_free_port = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", *on_a_free_port, *arguments]


@contextlib.contextmanager
def python(arguments, log, path):
    environment = {**os.environ, "RTJ_CHECKPOINT_PATH": str(path), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with log.open("a") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments], env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGTERM)
        process.wait(PATIENCE)


def test_sigterm_to_torchrun_loses_no_step_though_it_hits_the_loaders_workers(tmp_path):
    log = tmp_path / "log"
    with python(torchrun("--nproc-per-node=2", SCRIPT, "1000000000"), log, tmp_path) as launcher:
        wait_for(lambda: "finished 5" in log.read_text(), "training")
        launcher.send_signal(signal.SIGTERM)
        launcher.wait(PATIENCE)
    output = log.read_text()
    last = int(re.findall(r"finished (\d+)", output)[-1])
    assert f"Stopped on request at step {last}\n" in output
    assert newest_checkpoint(tmp_path).name == f"epoch-000001-step-{last:09d}"
    assert "DataLoader worker" not in output and "terminate called" not in output


def test_exit_codes_are_the_scripts_own_when_rank_0_hosts_the_store(tmp_path):
    log = tmp_path / "log"
    with python([SCRIPT.with_name("two_ranks.py"), "9 crash", "9"], log, tmp_path) as launcher:
        launcher.wait(PATIENCE)
    assert "9 crash: exit codes [1, 1]" in log.read_text()
    assert "9: exit codes [0, 0]" in log.read_text()


def example(path):
    os.environ["RTJ_CHECKPOINT_PATH"] = str(path)
    sys.argv = [str(EXAMPLE), "--steps=40"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


def test_the_example_learns(tmp_path):
    (output,) = succeed(example, size=1, backend=None, path=tmp_path).results
    losses = [float(loss) for loss in re.findall(r"step \d+ loss (\S+)", output)]
    assert losses[-1] < 0.6 * losses[0]
    assert re.search(r"weights sha256 [0-9a-f]{64}", output)


PRELOADING = """
import os, sys, tempfile
import trainer_sidecar, trainer_sidecar.training.preload
assert "torch" not in sys.modules
trainer_sidecar.training.preload.import_ahead()
import torch
assert len(os.listdir("/proc/self/task")) == 1 and not torch.cuda.is_initialized()
before = set(sys.modules)
for steps in (1, 2):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(torch.ones(4, 1), num_workers=steps - 1)
    with trainer_sidecar.Training({"model": model, "optimizer": optimizer}, loader) as training:
        for batch in training.batches(steps):
            model(batch).sum().backward()
            optimizer.step()
assert not (late := [name for name in set(sys.modules) - before if name.startswith(("torch", "trainer"))]), late
"""


def test_importing_is_lazy_and_preloading_leaves_nothing_to_import(tmp_path):
    with python(["-c", PRELOADING], tmp_path / "log", tmp_path) as process:
        assert process.wait(PATIENCE) == 0, (tmp_path / "log").read_text()
