"""The judgements behind a pod's heartbeat."""

import math
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.waiting import wait_for
from trainer_sidecar.protocol.heartbeat import Activity, CollectiveCounts, Heartbeat, RankState
from trainer_sidecar.protocol.telemetry_file import (
    DUMP_SUFFIX,
    HeartbeatRecord,
    LoopPhase,
    MissingPatches,
    RankCertainty,
    StallDetails,
    TelemetryFile,
    TimedStep,
)
from trainer_sidecar.protocol.wire import MAX_MESSAGE_BYTES, encode
from trainer_sidecar.supervisor.monitor import heartbeat
from trainer_sidecar.supervisor.monitor import usage as usage_module
from trainer_sidecar.supervisor.monitor.observer import RankObserver
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess, activity_of, ranks_among, spans_pods, steps_of
from trainer_sidecar.supervisor.monitor.stalls import StallTracker, shortlist
from trainer_sidecar.supervisor.monitor.usage import (
    Liveness,
    ProcessUsage,
    ThreadUsage,
    WaitKind,
    did_work,
    liveness_of,
)


def track(step_times, until, other_progress=()):
    tracker = StallTracker()
    for now in range(1, until + 1):
        steps = [time for time in step_times if time <= now]
        progress_at = max([0, *steps, *(time for time in other_progress if time <= now)])
        tracker.advance(now, 1.0, progress_at, len(steps), max(steps, default=0), begun=bool(steps))
    return tracker


def test_quick_steps_and_a_slow_start_are_no_stalls():
    tracker = track([60 + number / 10 for number in range(100)], until=80)
    assert (tracker.pauses, tracker.quiet) == (0, pytest.approx(10.1))
    assert tracker.longest_quiet <= 1


def test_a_pause_is_learned_when_it_ends():
    steps = [number / 10 for number in range(1, 53)] + [35.2 + number / 10 for number in range(50)]
    assert track(steps, until=35).pauses == 0
    tracker = track(steps, until=40)
    assert (tracker.pauses, tracker.longest_quiet) == (1, pytest.approx(30))


def test_long_steps_are_no_pauses_even_if_their_collectives_come_in_bursts():
    tracker = track(range(20, 201, 20), until=200, other_progress=[time for time in range(200) if time % 20 > 14])
    assert (tracker.pauses, tracker.longest_quiet) == (0, 15)


def test_idleness_is_learned_only_from_a_stall_that_ended():
    tracker = track([1, 2, 3], until=20)
    tracker.record_idle(15)
    assert tracker.longest_idle == 0
    tracker.advance(21, 1.0, 20.5, 4, 20.5, begun=True)
    assert tracker.longest_idle == 15


ASLEEP = ThreadUsage(cpu_seconds=5, queued_seconds=5, wakes=100)


def usage(main=ASLEEP, other=ASLEEP, **counters):
    return {1: ProcessUsage({1: main, 2: other}, **counters)}


@pytest.mark.parametrize(
    ("after", "worked"),
    [
        (usage(), False),
        (usage(ThreadUsage(5.001, 5.05, 102), ThreadUsage(5.001, 5, 102), io_bytes=80), False),
        (usage(ThreadUsage(5.1, 5, 101)), True),
        (usage(ThreadUsage(5.005, 5.9, 101, "R")), True),
        (usage(other=ThreadUsage(5.001, 5, 110)), True),
        (usage(other=replace(ASLEEP, state="D")), False),
        (usage(io_bytes=5000), True),
        (usage(socket_bytes=5000), True),
        (usage(children_cpu_seconds=0.1), True),
        ({**usage(), 3: ProcessUsage({3: ASLEEP})}, True),
    ],
    ids=[
        "asleep",
        "ticks",
        "computes",
        "starved",
        "wakes often",
        "a dead disk",
        "writes",
        "sends",
        "reaps",
        "starts a child",
    ],
)
def test_what_counts_as_work(after, worked):
    assert did_work(usage(), after, 1.0, None) == worked


def test_waiting_for_the_gil_is_no_work_but_computing_with_it_is():
    assert not did_work(usage(), usage(other=ThreadUsage(5.005, 5, 300)), 1.0, gil_held_in=1)
    assert did_work(usage(), usage(other=ThreadUsage(5.5, 5, 101)), 1.0, gil_held_in=1)


def test_nothing_is_idle_on_a_kernel_without_counters():
    assert did_work(usage(ThreadUsage()), usage(ThreadUsage()), 1.0, None)


def process(pid, evidence=RankCertainty.JOINED, alive=True, **record):
    return TorchProcess(
        0, pid, 0, "", HeartbeatRecord(evidence=evidence, **{"created_at": pid, "sampled_at": 50, **record}), alive
    )


def test_launchers_and_helpers_are_not_ranks():
    launcher, helper = process(1, RankCertainty.IMPORTED, rank=7), process(4, rank=1)
    assert ranks_among([launcher]) == [launcher]
    assert [each.pid for each in ranks_among([launcher, helper, process(2), process(3, rank=1)])] == [2, 3]


@pytest.mark.parametrize(
    ("processes", "activity"),
    [
        ([process(1, advances=20)], Activity.STARTING),
        ([process(1, advances=120)], Activity.STEPPING),
        ([process(1, advances=999, phase=LoopPhase.STARTING)], Activity.STARTING),
        ([process(1, phase=LoopPhase.ENDING), process(2, rank=1, phase=LoopPhase.SAVING)], Activity.SAVING),
        ([process(1, steps=3), process(2, rank=1, alive=False)], Activity.ENDING),
        ([process(1, steps=3), process(2, alive=False)], Activity.STEPPING),
        ([process(1, RankCertainty.IMPORTED, alive=False)], Activity.STARTING),
        ([process(1, rank=1, steps=3, alive=False), process(60, RankCertainty.IMPORTED)], Activity.STARTING),
    ],
    ids=["barriers", "a loop", "restoring", "saving", "a rank exits", "a helper exits", "a preamble", "a next script"],
)
def test_the_pods_activity(processes, activity):
    assert activity_of(processes) == activity


def test_a_later_script_adds_to_its_ranks_steps():
    assert steps_of([process(1, steps=3, alive=False), process(60, steps=2), process(61, rank=1, steps=4)]) == 5


@pytest.mark.parametrize(
    ("processes", "spans"),
    [
        ([process(1)], False),
        ([process(1, RankCertainty.IMPORTED), process(2, world_size=2), process(3, rank=1, world_size=2)], False),
        ([process(1, rank=2, world_size=4, alive=False), process(2, rank=3, world_size=4, alive=False)], True),
        ([process(1, rank=1, world_size=2, alive=False), process(60, world_size=1)], True),
        ([process(1, world_size=1, has_other_peers=1)], True),
    ],
    ids=["no group", "spawned here", "they have exited", "an earlier script", "another transport"],
)
def test_whether_the_ranks_have_worked_with_other_pods(processes, spans):
    assert spans_pods(processes) == spans


def test_a_large_pod_fits_a_message_and_keeps_its_culprits():
    sequences = tuple(CollectiveCounts(f"nccl:{number:048}@0", 10**9, 10**9, 10**9) for number in range(64))
    ranks = [RankState(rank, 0, 1, False, sequences, "é" * 1500) for rank in range(1024)]
    ranks[500] = replace(ranks[500], waiting=True)
    ranks[900] = replace(ranks[900], idle_seconds=30)
    ranks[1000] = replace(ranks[1000], stopped_seconds=5, stack="")

    kept = shortlist(ranks)

    assert len(encode(Heartbeat(ranks=kept))) < MAX_MESSAGE_BYTES / 2
    assert {500, 900, 1000} <= {state.rank for state in kept}
    assert [state.rank for state in kept if state.stack] == [0, 900]


def test_if_all_wait_the_ranks_furthest_behind_keep_their_stacks():
    ranks = [
        RankState(rank, 0, 9, True, (CollectiveCounts("g", n, n, 0),), "stack") for rank, n in enumerate([9, 7, 9, 8])
    ]
    assert [state.rank for state in shortlist(ranks) if state.stack] == [1, 3]


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "600"]) as process:
        yield process.pid
        process.kill()


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)


def test_a_process_that_ran_between_two_stops_was_not_stopped_throughout(sleeper):
    observer = RankObserver(sleeper)
    stop(sleeper)
    wait_for(lambda: observer.update(liveness_of(sleeper), HeartbeatRecord(), 1.0) or observer.stopped_seconds == 3)

    os.kill(sleeper, signal.SIGCONT)
    stop(sleeper)
    observer.update(liveness_of(sleeper), HeartbeatRecord(), 1.0)

    assert observer.stopped_seconds == 0


@pytest.fixture
def stepped(sleeper, tmp_path, monkeypatch):
    """A monitor, its clock, and the telemetry file of its one rank, which has just made a step."""
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(heartbeat, "time", clock)
    monitor = heartbeat.HeartbeatMonitor(tmp_path / "heartbeats/1")
    prefix = monitor.add(SimpleNamespace(rank=0, pid=sleeper))
    file = TelemetryFile(f"{prefix}-{sleeper}-{liveness_of(sleeper).started}")
    record = file.record
    record.evidence, record.steps, record.first_step_at, record.stepped_at = (
        RankCertainty.TRAINS,
        1,
        clock.now,
        clock.now,
    )
    return monitor, clock, file


def test_time_that_the_supervisor_did_not_see_is_no_evidence(sleeper, stepped):
    monitor, clock, _ = stepped
    stop(sleeper)

    for seconds in (1, 1, 600, 1):
        clock.now += seconds
        heartbeat = monitor.heartbeat(is_live=True)

    assert heartbeat.quiet_seconds == 3
    assert 0 < heartbeat.ranks[0].stopped_seconds <= 2


@pytest.mark.parametrize("is_aborted", [False, True])
def test_the_steps_since_the_last_sample_are_in_the_last_heartbeat(stepped, is_aborted):
    monitor, clock, file = stepped
    record = file.record
    clock.now += 1
    monitor.heartbeat(is_live=True)
    record.steps, record.first_step_time, record.last_step_time = 7, 5000.5, 5003.25
    if not is_aborted:
        monitor.record_exit(SimpleNamespace(rank=0), failed=False)

    heartbeat = monitor.heartbeat(is_live=not is_aborted)

    assert (heartbeat.steps, heartbeat.first_step_at, heartbeat.last_step_at) == (7, 5000.5, 5003.25)


def sample_as_the_supervisor_does(monitor, clock, hang_seconds):
    heartbeats = []
    for _ in range(12):
        clock.now += min(1.0, monitor.seconds_to_next_sample)
        heartbeats.append(monitor.heartbeat(is_live=True, hang_seconds=hang_seconds))
    return heartbeats


@pytest.mark.parametrize("timeout", [3, 8])
@pytest.mark.parametrize("lateness", [0, 0.1, 0.5, 0.9])
def test_a_heartbeat_is_overdue_at_the_moment_that_the_timeout_runs_out(stepped, timeout, lateness):
    monitor, clock, file = stepped
    record = file.record
    record.stepped_at += lateness

    heartbeats = sample_as_the_supervisor_does(monitor, clock, timeout)

    assert next(heartbeat.quiet_seconds for heartbeat in heartbeats if heartbeat.overdue) == timeout
    assert min(later.quiet_seconds - earlier.quiet_seconds for earlier, later in pairwise(heartbeats)) > 0.39


@pytest.mark.parametrize("steps", range(8))
def test_a_timeout_of_one_second_is_kept_to_wherever_the_last_step_falls(stepped, steps):
    monitor, clock, file = stepped
    record = file.record
    due, heartbeat, ends = clock.now + 1, None, [clock.now + 1 + 0.13 * step for step in range(steps + 1)]

    while not (heartbeat and heartbeat.overdue):
        clock.now = due
        record.stepped_at = max(end for end in ends if end <= clock.now)
        heartbeat = monitor.heartbeat(is_live=True, hang_seconds=1)
        due = clock.now + min(1.0, monitor.seconds_to_next_sample)

    assert clock.now - ends[-1] == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("has_details", "seconds"), [(True, 1.5), (False, 3.5)])
def test_a_short_timeout_brings_the_ranks_states_as_soon_as_they_have_published_details(stepped, has_details, seconds):
    monitor, clock, file = stepped
    record = file.record
    record.detailed_at = clock.now + 0.75 * has_details

    heartbeats = sample_as_the_supervisor_does(monitor, clock, 1.5)

    assert next(heartbeat.quiet_seconds for heartbeat in heartbeats if heartbeat.ranks) == seconds


@pytest.mark.parametrize(("timeout", "phase"), [(0, LoopPhase.STEPPING), (3, LoopPhase.SAVING)])
def test_no_heartbeat_is_overdue_without_a_timeout_or_outside_the_loop(stepped, timeout, phase):
    monitor, clock, file = stepped
    record = file.record
    record.phase = phase

    heartbeats = sample_as_the_supervisor_does(monitor, clock, timeout)

    assert [(heartbeat.quiet_seconds, heartbeat.overdue) for heartbeat in heartbeats] == [
        (second, False) for second in range(1, 13)
    ]


@pytest.mark.parametrize("lateness", [0.2, 0.7])
def test_timings_are_reported_as_their_interval_ends_and_not_at_the_next_sample(stepped, lateness):
    monitor, clock, file = stepped
    record = file.record
    record.first_step_at += lateness
    file.set_timed(True)
    file.add_timed_step(TimedStep(3, clock.now + 2, False, 1.0, (0.1, 0.3, 0.5, 0.1)))

    while monitor.timings is None and clock.now < 110:
        clock.now += min(1.0, monitor.seconds_to_next_sample)
        monitor.heartbeat(is_live=True, report_seconds=3)

    assert clock.now - record.first_step_at == pytest.approx(3, abs=0.02)
    monitor.heartbeat(is_live=False, report_seconds=3)
    assert monitor.seconds_to_next_sample == math.inf


def test_no_sample_is_asked_for_once_the_attempt_has_ended(stepped):
    monitor, clock, _ = stepped
    clock.now += 1.5
    monitor.heartbeat(is_live=True, hang_seconds=3)
    assert monitor.seconds_to_next_sample == 0.75

    monitor.heartbeat(is_live=False, hang_seconds=3)

    assert monitor.seconds_to_next_sample == math.inf


def test_a_missing_patch_is_one_warning_that_names_the_target_and_no_rank(stepped):
    monitor, clock, file = stepped
    file.publish(MissingPatches("2.99.0", ("torch.distributed.Work.wait",)))

    for _ in range(2):
        clock.now += 1
        monitor.heartbeat(is_live=True)

    [warning] = monitor.warnings
    assert warning.reason == "TorchPatchMissing"
    assert warning.message.startswith("rtj could not patch torch.distributed.Work.wait under torch 2.99.0.")


def test_an_ended_ranks_file_lasts_for_one_more_report(sleeper, stepped):
    monitor, clock, file = stepped
    os.kill(sleeper, signal.SIGKILL)
    os.waitid(os.P_PID, sleeper, os.WEXITED | os.WNOWAIT)

    seen = []
    for _ in range(2):
        clock.now += 1
        steps = monitor.heartbeat(is_live=True).steps
        seen.append((steps, monitor.telemetry_files, os.path.exists(file.path)))

    assert seen == [(1, [file.path], True), (1, [], False)]


class StalledRank:
    """A rank in a stall that began at time 0."""

    def __init__(self, folder):
        self._file = TelemetryFile(str(folder / "rank"))
        self.process, self.observer = replace(process(1), path=self._file.path), RankObserver(1)

    def at(self, now, details=None):
        if details:
            self._file.publish(details)
            self.process.record.detailed_at = now
        return self.observer.state(0, self.process, now, quiet=now)


def test_what_is_known_of_a_rank_outlasts_a_held_gil_but_not_progress(tmp_path):
    rank = StalledRank(tmp_path)
    rank.at(2, StallDetails(stack="in save"))
    assert rank.at(5).stack == "in save"
    rank.process.record.stepped_at = 6
    assert rank.at(7) == RankState(0)


def test_details_that_are_being_rewritten_do_not_make_a_waiting_rank_the_awaited_one(tmp_path):
    rank = StalledRank(tmp_path)
    rank.at(2, StallDetails(waiting=True, stack="before"))
    with open(rank.process.path, "r+b") as raw:
        raw.seek(raw.read().index(b"before"))
        raw.write(b"aft")
    assert not rank.at(3).is_awaited


def test_a_dump_is_never_emptied_through_a_link(tmp_path):
    rank = StalledRank(tmp_path)
    (other := tmp_path / "other").write_text("kept")
    os.symlink(other, rank.process.path + DUMP_SUFFIX)
    with other.open() as opened:
        rank.process.record.sampler_tid, rank.process.record.dump_fd = os.getpid(), opened.fileno()
        RankObserver(os.getpid())._dump_stack(rank.process)
    assert other.read_text() == "kept"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can switch user")
def test_another_user_can_create_a_telemetry_file_but_not_touch_a_ranks():
    script = """if True:
        import contextlib, os, sys
        from trainer_sidecar.protocol.telemetry_file import TelemetryFile, path_of_this_process
        prefix, others = sys.argv[1:]
        os.setgroups([]), os.setgid(65534), os.setuid(65534)
        record = TelemetryFile(path_of_this_process(prefix)).record
        record.evidence, record.steps = 2, 7
        folder = os.path.dirname(others)
        for change in (
            lambda: os.truncate(others, 0),
            lambda: os.unlink(others),
            lambda: os.rename(others, others + "x"),
            lambda: os.rename(folder, folder + "x"),
        ):
            with contextlib.suppress(PermissionError):
                change()
                sys.exit("it was allowed")
    """
    with tempfile.TemporaryDirectory() as volume:  # pytest's own folders are closed to other users
        os.chmod(volume, 0o755)
        monitor = heartbeat.HeartbeatMonitor(Path(volume, "heartbeats/1"))
        prefix = monitor.add(SimpleNamespace(rank=0, pid=None))
        subprocess.run([sys.executable, "-c", script, prefix, TelemetryFile(f"{prefix}-1-1").path], check=True)
        assert monitor.heartbeat(is_live=False).steps == 7


def test_a_wait_in_another_place_is_a_new_one(tmp_path):
    rank = StalledRank(tmp_path)
    places = enumerate(["recv", "recv", "send"], start=2)
    assert [rank.at(now, StallDetails(waiting=True, stack=place)).waiting_from for now, place in places] == [2, 2, 4]


def test_a_collective_that_moves_data_is_a_new_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(usage_module, "usage_of", lambda *_: ProcessUsage({1: replace(ASLEEP, wait=WaitKind.TIMED)}))
    rank, since = StalledRank(tmp_path), []
    for now, moved in enumerate([0, 10**6, 2 * 10**6, 2 * 10**6 + 300], start=2):
        rank.observer.update(Liveness(0, None), HeartbeatRecord(socket_bytes=moved), 1.0)
        rank.observer.measure([1], (), 1.0)
        since.append(rank.at(now, StallDetails(waiting=True)).waiting_from)
    assert since == [2, 3, 4, 4]
