import pytest

from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.log_lines import AttemptMarker


@pytest.mark.parametrize(
    ("written", "released", "marker"),
    [
        (
            log_lines.ranks_marker(3, 8, 2, is_warm=False, is_tagged=False),
            "rtj: attempt 3: starting 8 rank(s) cold as node rank 2",
            AttemptMarker(3, 8, 2, False),
        ),
        (
            log_lines.ranks_marker(3, 8, 2, is_warm=True, is_tagged=True),
            "rtj: attempt 3: starting 8 rank(s) warm as node rank 2; untagged lines are rank 16's",
            AttemptMarker(3, 8, 2, True),
        ),
        (
            log_lines.command_marker(4, 1),
            "rtj: attempt 4: running the command as node rank 1",
            AttemptMarker(4, None, 1, False),
        ),
        (
            log_lines.mpirun_marker(5, 16, 2),
            "rtj: attempt 5: running mpirun with 16 slot(s) on 2 pod(s)",
            AttemptMarker(5, None, 0, False),
        ),
    ],
)
def test_a_marker_is_read_as_it_is_written_now_and_as_release_cdfe312_wrote_it(written, released, marker):
    assert log_lines.parse_marker(log_lines.PREFIX + written) == log_lines.parse_marker(released) == marker


def test_another_line_about_an_attempt_is_no_marker():
    line = "rtj: attempt 2: running the command again, since it may look for a checkpoint"

    assert log_lines.parse_marker(line) is None
