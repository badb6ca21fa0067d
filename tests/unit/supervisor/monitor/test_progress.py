"""A pod's progress, from its sessions' messages and from the steps in its ranks' telemetry files."""

import pytest

from trainer_sidecar.protocol.pod import StepMark
from trainer_sidecar.protocol.rank import FirstStep, LoopInfo, NonFinite, Resumed, Saved, Stepped
from trainer_sidecar.protocol.telemetry_file import TelemetryFile
from trainer_sidecar.supervisor.monitor.progress import ProgressTracker


class Session:
    """One rank's session, which is also its own connection."""

    def __init__(self, tracker, file, number, resumed):
        self._tracker, self._file, self._number, self._has_stepped = tracker, file, number, False
        self.was_news = self.send(resumed)

    def send(self, message):
        return self._tracker.record(message, 1.0, self)

    def step(self, number, seconds=0.1, time=2.0):
        """Return whether the step caused a report at once."""
        self._file.add_session_step(self._number, step := Stepped(number, seconds, 0.0, time))
        is_first, self._has_stepped = not self._has_stepped, True
        return is_first and self.send(FirstStep(step, self._file.path, self._number))


@pytest.fixture
def tracker():
    return ProgressTracker()


@pytest.fixture
def files(tmp_path):
    return [TelemetryFile(str(tmp_path / name)) for name in "ab"]


def test_progress_is_the_newest_sessions_and_has_the_checkpoints_of_each(tracker, files):
    a, b = (Session(tracker, file, 1, Resumed(45, stored_step=40, folder="/run", name="1")) for file in files)
    a.send(LoopInfo(True, 50))
    a.step(49)
    assert tracker.report().saved_steps == {"/run": 40}

    second = Resumed(0, folder="/run/training-2", name="2", is_fresh=True)
    assert Session(tracker, files[0], 2, second).was_news
    b.step(50)  # late
    b.send(Saved(50, 0.1))
    b = Session(tracker, files[1], 2, second)
    assert not b.was_news
    b.step(1)

    progress = tracker.report()
    assert (progress.training, progress.latest.step, progress.saved_step, progress.last_step) == (2, 1, None, None)
    assert (progress.saved_steps, progress.fresh_folders) == ({"/run": 50}, ("/run/training-2",))


def test_only_the_first_step_is_news_and_a_report_has_the_last_with_the_time_at_which_it_ended(tracker, files):
    a, b = (Session(tracker, file, 1, Resumed(0)) for file in files)
    assert [a.step(1, seconds=99, time=10), b.step(1, time=11)] == [True, False]
    for number in range(2, 1000):  # more than the file holds
        a.step(number, time=10.5 + number)
        b.step(number, time=10 + number)

    progress = tracker.report()

    assert (progress.first, progress.latest, progress.step_seconds) == (StepMark(1, 10), StepMark(999, 1009), 0.1)


def test_steps_are_messages_without_a_telemetry_file(tracker):
    tracker.record(Resumed(4), 1.0)
    assert tracker.record(FirstStep(Stepped(5, 0.1, 0.0, 2.0)), 3.0)
    assert tracker.report().latest == StepMark(5, 2.0)
    assert not tracker.record(Stepped(6, 0.5, 0.0, 4.0), 5.0)
    assert (tracker.report().latest, tracker.report().step_seconds) == (StepMark(6, 4.0), 0.5)


def test_the_first_checkpoint_of_a_folder_is_news_and_later_ones_are_not(tracker):
    tracker.record(Resumed(0, folder="/run", is_fresh=True), 1.0)
    assert [tracker.record(Saved(step, 0.1), 2.0) for step in (3, 6)] == [True, False]


def test_non_finite_weights_are_news_also_before_a_rank_has_resumed(tracker):
    assert tracker.record(NonFinite(201), 1.0)
    assert tracker.report().non_finite_step == 201
