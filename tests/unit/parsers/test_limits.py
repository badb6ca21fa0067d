"""Past a limit, a command says so, with little memory and time."""

import pytest

from rtj.cli import logs
from rtj.errors import RtjError
from rtj.report.log_filter import LogEntry
from rtj.text import Line
from tests.capped import run_capped

SETUP = """
import contextlib, sys
import rtj.cli.doctor.cluster, rtj.cli.stragglers, rtj.convert.documents
from rtj.cli.main import main
def rtj(*words):
    sys.argv[1:] = words
    with contextlib.redirect_stderr(sys.stdout):
        try:
            main()
        except SystemExit as exit:
            assert exit.code
"""
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(20))
YAML = {
    "aliases": (LAUGHS, "with its aliases written out, the file has more than the limit of 2,000,000 values"),
    "depth": ("a: " + "[\n" * 1_000_000, "nested deeper than the limit of 100 levels"),
    "itself": ("a: &a [*a]", "contains itself"),
    "documents": ("---\na: 1\n" * 20_001, "more than the limit of 20,000 documents"),
}
READERS = (["convert"], ["doctor", "-f"])


def output_of(*commands, megabytes=128):
    text = run_capped("\n".join(f"rtj(*{words!r})" for words in commands), setup=SETUP, megabytes=megabytes)
    return " ".join(text.split())


@pytest.mark.parametrize(("text", "refusal"), YAML.values(), ids=YAML)
def test_yaml_that_would_expand_without_bound_is_refused(tmp_path, text, refusal):
    (path := tmp_path / "input.yaml").write_text(text)

    assert output_of(*([*reader, str(path)] for reader in READERS)).count(refusal) == len(READERS)


def test_a_checkpoint_or_an_endless_stream_in_place_of_a_file(tmp_path):
    with (path := tmp_path / "model.pt").open("wb") as sparse:
        sparse.truncate(100 << 30)

    output = output_of(*([*reader, str(path)] for reader in (*READERS, ["stragglers"])), ["convert", "/dev/zero"])

    assert [output.count(f"larger than the limit of {size} MiB") for size in (32, 256)] == [3, 1]


def test_a_tail_of_a_long_log_takes_little_memory():
    setup = "from tests.unit.parsers.test_limits import *"
    code = """
        backlog = logs.Backlog(tail=3)
        backlog.add(LogEntry(n, Line(f"{n:10000}")) for n in range(50_000))
        print(*(entry.line.text.strip() for entry in backlog.merged_with([])))
    """

    assert run_capped(code, setup=setup, megabytes=32) == "49997 49998 49999\n"


def test_logs_that_are_too_long_to_order_are_refused(monkeypatch):
    monkeypatch.setattr(logs, "MAX_BACKLOG_MEBIBYTES", 1)

    with pytest.raises(RtjError, match=r"limit of 1 MiB.*--tail"):
        logs.Backlog(tail=-1).add(LogEntry(n, Line("x" * 1000)) for n in range(10**9))
