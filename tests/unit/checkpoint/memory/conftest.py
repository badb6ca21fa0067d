from pathlib import Path

import pytest

from trainer_sidecar.protocol.pod import Snapshotting
from trainer_sidecar.protocol.snapshot_memory import ShmStore


@pytest.fixture
def home(tmp_path):
    return ShmStore(Snapshotting(str(tmp_path / "pod"), "node"), Path("/checkpoints"))
