import pytest

from trainer_sidecar.supervisor.output import SharedStream, TaggedWriter, failed_rank_and_code


def test_an_overlong_line_goes_out_in_parts_and_no_other_rank_joins_it(tmp_path):
    stream, bar = SharedStream(), b"#" * 20_000
    one, two = TaggedWriter(stream, "1: "), TaggedWriter(stream, "2: ")
    with (tmp_path / "log").open("wb") as log:
        for writer, data in ((one, bar), (one, bar), (two, b"a\nb"), (one, bar), (one, b""), (two, b"")):
            writer.write(log.fileno(), data)
    assert (tmp_path / "log").read_bytes().split(b"\n") == [b"1: " + bar * 2, b"2: a", b"1: " + bar, b"2: b", b""]


ROOT_CAUSE = "Root Cause (first observed failure):\n[0]:\n  time : 1\n  host : a\n  rank      : 5 (local_rank: 1)\n"


@pytest.mark.parametrize(
    ("code", "tail", "failed"),
    [
        (1, ROOT_CAUSE + "  exitcode  : -9 (pid: 7)\n", (5, 137)),
        (1, ROOT_CAUSE + "  exitcode  : 1 (pid: 7)\n", (0, 1)),
        (1, "ProcessExitedException: process 1 terminated with signal SIGKILL\n", (1, 137)),
        (1, "CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGSEGV: 11>.\n", (0, 139)),
        (1, "CalledProcessError: Command '['ffmpeg']' died with <Signals.SIGKILL: 9>.\n", (0, 1)),
        (1, "run.sh: line 3:   71 Killed                  python a.py\n", (0, 137)),
        (1, "Killed\nTraceback (most recent call last):\nValueError\n", (0, 1)),
        (247, "", (0, 137)),
    ],
)
def test_a_signal_below_a_launcher_is_the_ranks_exit_code(code, tail, failed):
    assert failed_rank_and_code(0, code, tail, nproc=4) == failed
