"""Reads what the ranks of `gpt2.py` have logged, and runs that script under plain torchrun."""

import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

from tests.integration.supervisor.pod import base_environment
from trainer_sidecar.supervisor import processes
from trainer_sidecar.supervisor.processes import send_signal

SCRIPT = Path(__file__).with_name("gpt2.py")


class Journal:
    def __init__(self, folder):
        self.folder = folder

    def of(self, event, rank=0, attempt=None):
        path = self.folder / f"journal-{rank}"
        notes = map(json.loads, path.read_text().split("\n")[:-1] if path.exists() else ())
        return [note for note in notes if note["event"] == event and attempt in (None, note["attempt"])]

    def cause(self, fault, rank):
        (self.folder / "draft").write_text(fault)
        (self.folder / "draft").rename(self.folder / f"fault-{rank}")


@contextlib.contextmanager
def under_torchrun(folder, ranks, arguments, env, restarts=0):
    """Yield torchrun's process. Its output goes to ours."""
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    # With its default, shared store, torchrun's ranks dial the addresses that the attempt before left there.
    env = {**base_environment(), **env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with subprocess.Popen([*launch, SCRIPT, folder, "--plain", *map(str, arguments)], env=env) as torchrun:
        try:
            yield torchrun
        finally:
            ranks = list(processes.descendants(processes.scan(), torchrun.pid)) if torchrun.poll() is None else []
            torchrun.kill()
            for process in ranks:
                send_signal(process.pid, signal.SIGKILL)
