import shutil
import tempfile
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import Pod


@pytest.fixture
def folder():
    """Short, because the path of a Unix socket is limited."""
    path = Path(tempfile.mkdtemp(prefix="rtj-"))
    yield path
    shutil.rmtree(path)


@pytest.fixture
def start_pod(folder):
    pods = []

    def start(*command, **env):
        pods.append(Pod(folder, f"pod{len(pods)}", command, env))
        return pods[-1]

    yield start
    for pod in pods:
        pod.close()
        print(pod.log)
