"""`rtj sandbox`, in every case that needs no cluster."""

import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner, Result

from rtj.cli.main import app
from rtj.sandbox import folder as folders
from rtj.sandbox import processes
from rtj.sandbox.layout import SandboxFolder


@pytest.fixture
def folder(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> SandboxFolder:
    monkeypatch.setenv("RTJ_SANDBOX_DIR", str(tmp_path / "sandbox"))
    return SandboxFolder(tmp_path / "sandbox")


def sandbox(arguments: str) -> Result:
    return CliRunner().invoke(app, ["sandbox", *arguments.split()])


def leave_stale_sandbox(folder: SandboxFolder, record: str) -> None:
    folders.claim(folder)
    folder.state.path.mkdir()
    folder.process_record.write_text(record)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("up --nodes 0", "1 to 64 nodes"),
        ("up --gpus -1", "0 or more GPUs"),
        ("up --chart /nowhere", "no chart at /nowhere"),
        ("up --chart . --set replicas", "key=value"),
        ("up --no-chart --set a=b", "--no-chart"),
        ("env", "rtj sandbox up"),
        ("fault heal node1", "rtj sandbox up"),
        ("fault preempt node1 --notice soon", "'soon' is not a duration"),
        ("fault poweroff node1 --speed 0.5", "only with slow"),
        ("fault poweroff", "needs a node"),
        ("fault apiserver", "rtj sandbox up"),
        ("fault apiserver node1", "takes no node"),
        ("fault apiserver --down-for soon", "'soon' is not a duration"),
        ("fault heal node1 --down-for 1s", "only with apiserver"),
    ],
)
def test_bad_input_gets_one_line(folder: SandboxFolder, arguments: str, cause: str) -> None:
    result = sandbox(arguments)

    assert result.exit_code == 1
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert not folder.path.exists()


def test_a_folder_with_other_files_is_left_alone(folder: SandboxFolder) -> None:
    folder.state.path.mkdir(parents=True)

    assert "holds other files" in sandbox("up --no-chart").stderr
    assert sandbox("down --purge").exit_code == 0
    assert folder.state.path.exists()


def test_down_keeps_shared_files_until_purged(folder: SandboxFolder) -> None:
    leave_stale_sandbox(folder, record="")
    folder.shared.mkdir()
    (folder.shared / "checkpoint").touch()

    sandbox("down")
    assert (folder.shared / "checkpoint").exists()
    assert not folder.state.path.exists()

    sandbox("down --purge")
    assert not folder.path.exists()


@pytest.mark.parametrize("pid_was_reused", [True, False])
def test_down_kills_only_the_very_process_that_up_started(folder: SandboxFolder, pid_was_reused: bool) -> None:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        pid, start_time, boot = str(processes.identity(child.pid)).split()
        leave_stale_sandbox(folder, f"{pid} {int(start_time) - pid_was_reused} {boot}")

        assert sandbox("down").exit_code == 0

    assert child.returncode == (0 if pid_was_reused else -9)
    assert not folder.path.exists()


def test_help_imports_nothing_heavy() -> None:
    code = "import sys, rtj.cli.main; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()

    assert not {"kubernetes", "kopf", "pydantic", "rattler", "rtj.sandbox"} & set(imported)
