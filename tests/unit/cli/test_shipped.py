"""`rtj files` and `rtj demo`."""

import sys
from pathlib import Path

import pytest

from rtj import shipped
from rtj.cli.main import run
from tests.packages import REPOSITORY

Capture = pytest.CaptureFixture[str]


@pytest.mark.parametrize("words", [[], ["charts/rtj"], ["crds/"], ["examples/gpt/job.yaml"]], ids=str)
def test_files_prints_the_checkouts_own(words: list[str], capsys: Capture) -> None:
    assert run(["files", *words]) == 0
    assert capsys.readouterr().out == f"{Path(REPOSITORY, *words)}\n"


@pytest.mark.parametrize("path", ["chart", "..", "/", "x" * 5000], ids=lambda path: path[:5])
def test_files_refuses_what_is_not_there(path: str, capsys: Capture) -> None:
    assert run(["files", path]) == 1
    assert capsys.readouterr().err.startswith("rtj comes with no ")


@pytest.mark.parametrize("command", ["files", "demo"])
def test_a_copy_without_the_files_says_so(
    command: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: Capture
) -> None:
    monkeypatch.setattr(shipped, "CHART", tmp_path / "none")
    monkeypatch.setattr(shipped, "EXAMPLES", tmp_path / "none")

    assert run([command]) == 1
    assert "has no chart or examples" in capsys.readouterr().err


def test_the_demo_asks_for_torch_before_it_starts_anything(monkeypatch: pytest.MonkeyPatch, capsys: Capture) -> None:
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delattr("os.execv")

    assert run(["demo"]) == 1
    assert capsys.readouterr().err.endswith("pip install torch\n")
