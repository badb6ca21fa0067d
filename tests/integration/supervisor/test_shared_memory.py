"""A real supervisor, rank and loader on a small /dev/shm, which a user and mount namespace of the test's own has."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import Pod
from trainer_sidecar.protocol.pod import CheckpointConfig, SnapshotConfig

# Snapshots take 96 of 512 MiB, and the batches of an evaluation then need 448.
SCRIPT = """
import pathlib, shutil, time, torch
from trainer_sidecar import Training

def evaluate():
    batches = torch.utils.data.DataLoader(range(28), num_workers=2, collate_fn=lambda _: torch.ones(4 << 20))
    return sum(len(batch) for batch in list(batches))

model = torch.nn.Linear(1024, 12 * 1024)
with Training({"model": model}) as training:
    for step in training.batches(8):
        time.sleep(0.2)
        if step == 4:
            print("held", shutil.disk_usage("/dev/shm").used >> 20)
            print("evaluated", evaluate())
"""


def train(folder, *command):
    folder = Path(folder)
    pod = Pod(folder, "pod", command, {"OUT": str(folder)})
    try:
        saving = CheckpointConfig(str(folder / "checkpoints"))
        pod.send_desired(checkpointing=saving, snapshots=SnapshotConfig("/dev/shm/rtj-snapshots-a", "node"))
        run = pod.train()
        failures, warnings = [each.log_tail for each in run.failures], [each.message for each in pod.report.warnings]
    finally:
        pod.close()
    print(json.dumps({"failures": failures, "warnings": warnings, "log": pod.log}))


@pytest.mark.slow
def test_a_loader_gets_the_shared_memory_that_snapshots_held(folder):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=512m tmpfs /dev/shm && exec "$@"', "sh"]
    if subprocess.run([*mount, "true"], check=False).returncode:
        pytest.skip("needs user namespaces")
    (folder / "train.py").write_text(SCRIPT)

    command = [*mount, sys.executable, "-m", __name__, folder, "python", "train.py"]
    outcome = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    assert outcome["failures"] == []
    assert "held 96\n" in outcome["log"]
    assert f"evaluated {112 << 20}\n" in outcome["log"]
    assert any("Snapshots gave back 96 MiB" in each for each in outcome["warnings"])


if __name__ == "__main__":
    train(*sys.argv[1:])
