"""What a session does for the plain loop, Lightning and the Hugging Face Trainer alike, on real gloo ranks."""

import re

import pytest

from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.memory import flush
from trainer_sidecar.integrations import newest_checkpoint
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import (
    Fatal,
    Hello,
    LoopInfo,
    NonFinite,
    RankWarning,
    Resumed,
    Saved,
    SaveSettings,
    SessionEnded,
    Stepped,
    Stopped,
    Stopping,
)
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.protocol.timings import RankScore, Scores

# Stopping, and resuming from storage.


def test_a_signal_to_one_rank_stops_all_after_a_whole_step_and_training_ends_as_if_undisturbed(job):
    mid_step = job.stop({"batch 3": "stop"})
    loop_info = LoopInfo(saves_on_stop=True, last_step=8, constant_batch=job.adapter == "loop")
    for rank in (0, 1):
        resumed, *loop_infos = [
            each for each in mid_step.supervisor.heard[rank] if isinstance(each, Resumed | LoopInfo)
        ]
        assert (resumed.step, resumed.folder, loop_infos) == (0, str(job.checkpoints), [loop_info] * 2)
        assert [mid_step.steps(kind, rank) for kind in (Stepped, Saved, Stopped)] == [[1, 2], [2], [2]]
        assert mid_step.supervisor.of(Stopping, rank) == [Stopping(signalled=rank == 1)]
    assert not mid_step.supervisor.of(SessionEnded)

    at_epoch_end = job.stop({"batch 2": "stop"})
    in_second_epoch = job.stop({"batch 1": "stop"})
    in_last_step = job.stop({"batch 8": "stop"})
    assert [outcome.steps(Stopped) for outcome in (at_epoch_end, in_second_epoch, in_last_step)] == [[3], [4], [8]]
    assert not job.logged("finished")

    last = job.finish()
    assert (last.steps(Resumed), last.steps(Stepped), last.steps(Saved)) == ([8], [], [])
    assert last.supervisor.of(SessionEnded) == [SessionEnded()]
    assert len(job.saved()) == 3
    job.assert_as_if_undisturbed(last)
    if job.adapter != "loop":
        assert job.finish(1, load=newest_checkpoint(job.checkpoints)).results[0] == last.results[0]


def test_a_signal_during_start_up_stops_before_the_first_step(job):
    stopped = job.stop({"start 1": "signal"})
    assert (stopped.steps(Stopped), job.logged("batch"), job.saved()) == ([0], [], [])


def test_a_request_saves_once_and_all_ranks_report_every_step(job):
    scores = Scores(7, 1, worst=(RankScore(1, "node2", "forward", 0.5, 0.6),))
    with job.running(2, events={"batch 3": "await_decision"}) as outcome:
        wait_for(lambda: len(job.logged("batch", 1)) == 3, "the second step")
        for rank in (0, 1):
            outcome.supervisor.tell(rank, scores)
        outcome.supervisor.tell(0, SaveSettings(requests=1))

    assert outcome.exit_codes == [0, 0], outcome.errors
    for rank in (0, 1):
        assert (outcome.steps(Saved, rank), outcome.steps(Stepped, rank)) == ([2, 8], [*range(1, 9)])
        hello, resumed, *_, last = outcome.supervisor.heard[rank]
        assert (hello, resumed, last) == (Hello(7, rank, outcome.pids[rank]), Resumed(0), SessionEnded())
    if job.adapter != "loop":  # a plain loop reads `training.scores` itself
        assert (job.logged("scores"), job.logged("scores", 1)) == ([scores.metrics()], [])


# Resuming from memory.


def write_snapshots_to_storage(job, pods):
    """As each pod's supervisor does when the pod goes."""
    for pod in pods:
        store = ShmStore(SnapshotConfig(str(job.folder / pod), "node"), job.checkpoints)
        flush.write_shards(store.path, store.copies(), CheckpointFolder(job.checkpoints), lambda length: None)
    job.lose_pods(pods)


def test_a_killed_rank_a_lost_pod_and_the_end_of_all_pods_cost_no_finished_step_and_change_no_bit(job):
    mid_epoch = job.kill(batch=5, after_step=2, pods="ab")
    at_epoch_end = job.kill(batch=3, after_step=3, pods="ab")
    job.lose_pods("b")
    from_a_peer = job.kill(batch=5, after_step=5, pods="ca")
    write_snapshots_to_storage(job, "ca")
    assert job.saved() == []

    last = job.finish(pods="xy")

    starts = mid_epoch, at_epoch_end, from_a_peer, last
    assert [each.supervisor.of(Resumed) for each in starts] == [[Resumed(0)], *([Resumed(n, 0, 0)] for n in (2, 3, 5))]
    assert not [warning for each in starts for rank in (0, 1) for warning in each.supervisor.of(RankWarning, rank)]
    job.assert_as_if_undisturbed(last, kills=3)
    assert list(job.folder.glob("?/*/*")) == [], "the last save frees the memory"


@pytest.mark.parametrize("step", [2, 6], ids=["mid-epoch", "between epochs"])
def test_a_stop_right_after_resuming_from_memory_saves_that_step(job, step):
    job.kill(batch=2 * step + 1, after_step=step, pods="a")
    stopped = job.stop({"start 1": "signal"}, 1, pods="a")
    assert (stopped.steps(Saved), stopped.steps(Stopped)) == ([step], [step])
    job.lose_pods("a")
    job.assert_as_if_undisturbed(job.finish(1, pods="b"), 1, kills=1)


def test_a_snapshot_that_leaves_no_step_to_do_is_saved_as_a_checkpoint(job):
    job.kill(batch=5, after_step=2, pods="a")
    ended = job.finish(1, pods="a", steps=2)
    assert (ended.steps(Stepped), ended.steps(Saved)) == ([], [2])
    assert job.finish(1).steps(Stepped) == [*range(3, 9)]


# Refusals and failed saves.


def test_the_last_save_is_tried_again_and_without_it_training_fails(job):
    assert job.finish(1, events={"save 1": "fill_the_disk"}, steps=1).steps(Saved) == [1]

    outcome = job.run(1, events={"batch 1": "fill_the_disk_for_good"}, steps=2)

    assert "SaveError: Training has ended at step 2, which could not be saved" in outcome.errors[0]
    assert not outcome.supervisor.of(SessionEnded)


def test_weights_that_are_not_finite_are_not_saved(job):
    job.finish(1, steps=1)
    before = job.saved()

    outcome = job.run(1, events={"batch 1": "make_weights_nan"}, steps=2)

    assert (outcome.exit_codes, outcome.steps(NonFinite), job.saved()) == ([1], [2], before)


def test_a_path_that_another_run_trains_on_is_refused(job):
    with Training({}, path=job.checkpoints):
        outcome = job.run(1)

    assert [fatal.reason for fatal in outcome.supervisor.of(Fatal)] == ["PathInUse"]


def test_a_checkpoint_that_does_not_load_fails_the_job(job):
    job.finish(1, steps=1)
    before = job.saved()

    outcome = job.run(1, width=5)

    (fatal,) = outcome.supervisor.of(Fatal)
    assert fatal.reason == "RestoreFailed"
    assert str(before[0]) in fatal.message and re.search("size mismatch|has shape", fatal.message)
    assert (outcome.exit_codes, outcome.steps(Resumed), job.saved()) == ([1], [], before)
