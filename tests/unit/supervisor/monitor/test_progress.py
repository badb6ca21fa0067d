from trainer_sidecar.protocol.rank import LoopInfo, NonFinite, Resumed, Saved, Stepped
from trainer_sidecar.supervisor.monitor.progress import ProgressTracker


def test_progress_follows_the_newest_training_and_keeps_the_checkpoints_of_each():
    tracker = ProgressTracker()
    for rank in "ab":
        tracker.record(Resumed(45, stored_step=40, folder="/run", name="1"), 1.0, rank)
    tracker.record(LoopInfo(True, 50), 1.0, "a")
    tracker.record(Stepped(49, 0.1), 2.0, "a")
    assert tracker.report().saved_steps == {"/run": 40}

    assert tracker.record(Resumed(0, folder="/run/training-2", name="2", is_fresh=True), 3.0, "a2")
    tracker.record(Stepped(50, 0.1), 3.0, "b")  # late
    tracker.record(Saved(50, 0.1), 3.0, "b")
    assert not tracker.record(Resumed(0, folder="/run/training-2", name="2", is_fresh=True), 3.0, "b2")
    tracker.record(Stepped(1, 0.1), 4.0, "b2")

    progress = tracker.report()
    assert (progress.training, progress.latest.step, progress.saved_step, progress.last_step) == (2, 1, None, None)
    assert (progress.saved_steps, progress.fresh_folders) == ({"/run": 50}, ("/run/training-2",))


def test_the_first_checkpoint_of_a_folder_is_news_and_later_ones_are_not():
    tracker = ProgressTracker()
    tracker.record(Resumed(0, folder="/run", is_fresh=True), 1.0)
    assert [tracker.record(Saved(step, 0.1), 2.0) for step in (3, 6)] == [True, False]


def test_non_finite_weights_are_news_also_before_a_rank_has_resumed():
    tracker = ProgressTracker()
    assert tracker.record(NonFinite(201), 1.0)
    assert tracker.report().non_finite_step == 201
