"""The command as a process: help, completion, pipes and Ctrl-C."""

import signal
import subprocess
import sys

import pytest

from rtj.cli.completion import for_kubectl
from rtj.cli.main import app, move_global_options
from tests.unit.cli.api_server import job, pod


def test_help_imports_nothing_heavy():
    code = "import sys; from rtj.cli.main import run; run(['--help']); print(*sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "Commands:" in printed
    assert not {"jinja2", "kubernetes", "pydantic", "rich", "urllib3", "yaml"} & set(printed.split())


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("-n status status -o json", "status -n status -o json"),
        ("--context c nodes -n a release node1", "nodes release --context c -n a node1"),
        ("-A nodes --help", "nodes -A --help"),
        ("-n a --help", "--help"),
        ("convert - -n", "convert - -n"),
    ],
)
def test_options_move_behind_the_command(typed, meant):
    assert move_global_options(typed.split(), ["nodes"]) == meant.split()


def test_completion_for_kubectl(server):
    server.put("resilienttrainingjobs", job("gpt"))
    server.put("resilienttrainingjobs", job("gemma", "team"))
    assert for_kubectl(app, ["lo"]) == ["logs", ":4"]
    assert for_kubectl(app, ["status", ""]) == ["gpt", ":4"]
    assert for_kubectl(app, ["-n", "team", "logs", "rtj/g"]) == ["rtj/gemma", ":4"]
    assert for_kubectl(app, ["status", "--context", ""]) == ["test", ":4"]
    server.forbid("resilienttrainingjobs")
    assert for_kubectl(app, ["status", ""]) == [":0"]


def test_completion_for_bash(server, rtj, monkeypatch):
    server.put("resilienttrainingjobs", job("gpt"))
    assert "_RTJ_COMPLETE=complete_bash" in rtj("completion", "bash").out
    for name, value in {"_RTJ_COMPLETE": "complete_bash", "COMP_WORDS": "rtj logs g", "COMP_CWORD": "2"}.items():
        monkeypatch.setenv(name, value)
    assert rtj().out == "gpt\n"


def test_a_broken_pipe_and_ctrl_c_are_quiet(server):
    server.put("resilienttrainingjobs", job(status={"attempt": 1}))
    server.put("pods", pod("gpt-0-a", 0))
    server.log("gpt-0-a", 10, "first")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    # If pytest runs in the background, SIGINT is ignored, and its children would inherit that.
    code = "import signal; signal.signal(2, signal.default_int_handler); from rtj.cli.main import main; main()"
    command = [sys.executable, "-c", code, "logs", "-f", "gpt"]
    with subprocess.Popen(command, **pipes) as cut, subprocess.Popen(command, **pipes) as interrupted:
        assert [each.stdout.readline() for each in (cut, interrupted)] == [b"first\n"] * 2
        cut.stdout.close()
        server.log("gpt-0-a", 11, "second")
        interrupted.send_signal(signal.SIGINT)
        assert [(each.wait(), each.stderr.read()) for each in (cut, interrupted)] == [(1, b""), (130, b"")]
