import contextlib
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.gpu.machine import POD_ENV
from tests.integration.supervisor.conftest import folder, start_pod  # noqa: F401
from tests.rig.rig import Rig


@pytest.fixture
def start_job(folder):  # noqa: F811
    with contextlib.ExitStack() as jobs:

        def start(*command, env=(), **spec):
            job = Rig(folder, command, {**POD_ENV, **dict(env)}, **spec)
            jobs.callback(lambda: print(job.log))
            return jobs.enter_context(job)

        yield start


@pytest.fixture
def shm_path():
    """CUDA pins files only in memory."""
    path = Path(tempfile.mkdtemp(prefix="rtj-", dir="/dev/shm"))
    yield path
    shutil.rmtree(path)
