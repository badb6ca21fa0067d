"""The sidecar's command, as the first process of a PID namespace."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from rtj.manifests.sidecar import SidecarConfig, add_sidecar
from tests.waiting import PATIENCE


@pytest.fixture
def start(tmp_path):
    """Call it with a shell line that stands in for Python."""
    command = add_sidecar({"metadata": {}, "spec": {}}, {}, SidecarConfig("image", "url", "ca"))["command"]
    containers = []

    def start(python):
        (tmp_path / "python").write_text(f"#!/bin/sh\n{python}")
        (tmp_path / "python").chmod(0o755)
        unshare = ["unshare", "--map-root-user", "--pid", "--kill-child"]
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        containers.append(subprocess.Popen([*unshare, *command], env=env, stdout=subprocess.PIPE))
        return containers[-1]

    yield start
    for container in containers:
        container.kill()
        container.communicate()


def test_sigterm_ends_it_while_python_is_still_starting(start):
    container = start("echo starting; exec sleep 600")
    assert container.stdout.readline() == b"starting\n"

    os.kill(int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text()), signal.SIGTERM)

    assert container.wait(PATIENCE) == 0


def test_it_ends_with_pythons_exit_code(start):
    assert start("exit 3").wait(PATIENCE) == 3
