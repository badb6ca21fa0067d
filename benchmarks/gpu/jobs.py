"""One pod of GPT-2's ranks. Both ways get the same script and variables."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tests.gpu.journal import SCRIPT, Journal
from tests.gpu.machine import POD_ENV
from tests.rig.rig import Rig

PATIENCE = 200.0
# Without the tests' settings for deterministic kernels and for compiling beside other tests.
ENV = {name: value for name, value in POD_ENV.items() if not name.startswith(("CUBLAS_", "TORCHINDUCTOR_"))}


@contextlib.contextmanager
def new_journal() -> Iterator[Journal]:
    with tempfile.TemporaryDirectory(prefix="rtj-") as folder:
        yield Journal(Path(folder))


@contextlib.contextmanager
def under_rtj(journal: Journal, ranks: int, arguments: Sequence[object]) -> Iterator[Rig]:
    command, checkpoint = ["python", SCRIPT, journal.folder, *arguments], {"path": str(journal.folder / "checkpoints")}
    job = Rig(journal.folder, command, ENV, replicas=1, nprocPerNode=ranks, checkpoint=checkpoint)
    try:
        with job:
            yield job
    finally:
        print(job.log, flush=True)
