"""Checkpoints that a release wrote resume under this code. RTJ_TEST_RELEASE names another commit to write them with."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.frameworks.fork_server import ADAPTERS, OFFLINE
from tests.integration.training.ranks import host_store
from tests.packages import REPOSITORY, run, unpacked
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE

RELEASE = os.environ.get("RTJ_TEST_RELEASE", "cdfe312")
SCRIPT = Path(__file__).with_name("train.py")
RANKS = 2


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    run("git", "archive", "--prefix=old/", f"--output={folder}/old.tar.gz", RELEASE, "trainer_sidecar", cwd=REPOSITORY)
    return unpacked(folder / "old.tar.gz", folder / "unpacked")


def train(code: Path, adapter: str, folder: Path, stop_at_batch: int = 0) -> list[dict]:
    """Run the script on the `trainer_sidecar` in `code`, and return each rank's report."""
    folder.mkdir(exist_ok=True)
    store = host_store()
    environment = {
        **os.environ,
        **OFFLINE,
        "PYTHONPATH": str(code),
        "WORLD_SIZE": str(RANKS),
        "LOCAL_WORLD_SIZE": str(RANKS),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_RUN_ID": "job",
        "RTJ_CHECKPOINT_PATH": str(folder / "checkpoints"),
        "ADAPTER": adapter,
        "STOP_AT_BATCH": str(stop_at_batch),  # not an argument, since those identify the training
    }
    ranks = [
        subprocess.Popen([sys.executable, SCRIPT], cwd=folder, env=environment | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in map(str, range(RANKS))
    ]
    try:
        assert [rank.wait(180) for rank in ranks] == [STOPPED_EXIT_CODE if stop_at_batch else 0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    reports = [json.loads((folder / f"report-{rank}.json").read_text()) for rank in range(RANKS)]
    assert {Path(each["package"]) for each in reports} == {code / "trainer_sidecar"}
    return reports


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_a_checkpoint_of_the_release_resumes_as_if_undisturbed(release: Path, adapter: str, tmp_path: Path) -> None:
    stopped = train(release, adapter, tmp_path / "upgraded", stop_at_batch=15)
    resumed = train(REPOSITORY, adapter, tmp_path / "upgraded")

    undisturbed = train(REPOSITORY, adapter, tmp_path / "undisturbed")

    for before, after, whole in zip(stopped, resumed, undisturbed, strict=True):
        assert after["batches"]
        assert before["batches"] + after["batches"] == whole["batches"]
        assert after["weights"] == whole["weights"]
