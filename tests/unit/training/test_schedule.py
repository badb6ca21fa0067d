import pytest

from trainer_sidecar.training import checkpointer


@pytest.mark.parametrize(
    ("interval", "cost", "fault_seconds", "expected"),
    [
        (0.001, 50, None, 0.001),
        (None, None, None, 5),
        (None, 2, None, 118.7),
        (None, 2, 900, 58.7),
        (None, 300, 3600, 1276.5),  # where Young's term alone gives 1470
        (None, 500, 200, 200),
        (None, 0.001, None, 10),
        (None, 500, 10**6, 3600),
    ],
)
def test_the_time_between_saves(interval, cost, fault_seconds, expected):
    assert checkpointer.seconds_between_saves(interval, cost, fault_seconds) == pytest.approx(expected, abs=0.05)
