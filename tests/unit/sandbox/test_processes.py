"""Which exits of a daemon count as errors."""

from pathlib import Path

import pytest

from rtj.sandbox import SandboxError, processes
from rtj.sandbox.layout import StateFolder
from tests.waiting import wait_for


def test_a_restart_is_no_error_and_the_new_process_is_watched(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(processes, "INNER_STATE", StateFolder(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "logs").mkdir()
    command = ("sh", "-c", "test -e ran && { echo second life; exit 3; }; : >ran; exec sleep 60")
    group = processes.Daemons()
    group.start(*command)
    wait_for((tmp_path / "ran").exists, "the first life")

    group.restart(command, down_for=0)

    with pytest.raises(SandboxError, match="sh exited with 3: second life"):
        group.raise_on_first_exit()


def test_a_program_that_is_down_cannot_be_restarted() -> None:
    with pytest.raises(SandboxError, match="down already"):
        processes.Daemons().restart(["kube-apiserver"], down_for=0)
