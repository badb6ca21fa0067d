from pathlib import Path

import pytest

from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore


@pytest.fixture
def shm(tmp_path):
    return ShmStore(SnapshotConfig(str(tmp_path / "pod"), "node"), Path("/checkpoints"))
