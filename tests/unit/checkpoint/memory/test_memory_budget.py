"""Snapshots free their memory when the job needs it. The container's cgroup and the node's memory are fake files."""

import asyncio
import os
import shutil
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.unit.supervisor.test_oom import V1, V2, make_cgroup
from tests.waiting import wait_for
from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint.memory import collectives, planning, writer
from trainer_sidecar.checkpoint.memory.planning import SnapshotPlacement
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState
from trainer_sidecar.protocol import snapshot_memory, snapshot_slots
from trainer_sidecar.protocol.pod import (
    AttemptReport,
    DesiredAttempt,
    DesiredPodState,
    RankFailure,
    SnapshotConfig,
    StepMark,
    TrainingProgress,
)
from trainer_sidecar.protocol.snapshot_memory import MIB, Headroom, ShmStore
from trainer_sidecar.supervisor import snapshots

GIB = 1 << 30
PLENTY = 1000 * GIB


@pytest.mark.parametrize(
    ("headroom", "limit_bytes", "gibibytes"),
    [
        (Headroom(0, PLENTY, PLENTY, limit=8 * GIB, request=8 * GIB), None, 4),
        (Headroom(2 * GIB, PLENTY, PLENTY, limit=6 * GIB, request=6 * GIB), None, 4),
        (Headroom(0, PLENTY, PLENTY, request=2 * GIB), None, 1),
        (Headroom(0, PLENTY, PLENTY, limit=80 * GIB, request=-GIB), None, 0),
        (Headroom(0, 4 * GIB, PLENTY, request=80 * GIB), None, 2),
        (Headroom(0, PLENTY, 100 * GIB), None, 25),
        (Headroom(0, PLENTY, PLENTY, request=GIB), 10 * GIB, 10),
        (Headroom(0, PLENTY, PLENTY, limit=7 * GIB), 10 * GIB, 4),
    ],
    ids=["limit", "held", "request", "past it", "volume", "neither", "the user's", "the user's is too much"],
)
def test_snapshots_stay_within_what_the_pod_asked_for(headroom, limit_bytes, gibibytes):
    assert snapshot_memory.allowance(headroom, limit_bytes) == gibibytes * GIB


@given(st.integers(0, PLENTY), st.none() | st.integers(0, PLENTY), st.none() | st.integers(0, PLENTY))
def test_what_is_allowed_is_no_shortage_at_once(spare, request, limit_bytes):
    held = snapshot_memory.allowance(Headroom(0, spare, PLENTY, request=request), limit_bytes)
    after = Headroom(held, spare - held, PLENTY - held, request=None if request is None else request - held)
    assert snapshot_memory.shortage(after, limit_bytes) is None


def test_checks_come_sooner_as_memory_fills():
    seconds = [
        snapshot_memory.seconds_to_next_check(Headroom(GIB, spare, PLENTY)) for spare in (PLENTY, 2 * GIB, GIB // 2)
    ]
    assert seconds == [1.0, 7 / 16, 1 / 16]


class Machine:
    """A fake /proc and cgroup, whose memory figures a test can `set`."""

    def __init__(self, folder):
        self.proc = folder / "self"
        self.proc.mkdir()
        make_cgroup(self.proc, V2, "0::/", "/", "")(0)
        self.set(used=GIB)

    def set(self, used, limit=4 * GIB, cache=0, available=60 * GIB):
        files = {
            "../meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {available >> 10} kB",
            "fs/memory.stat": f"inactive_file {cache // 2}\nactive_file {cache // 2}\n",
            "fs/memory.max": limit,
            "fs/memory.current": used + cache,
        }
        for name, text in files.items():
            (self.proc / "new").write_text(f"{text}\n")
            (self.proc / "new").replace(self.proc / name)


class Pod:
    """A supervisor's SnapshotManager, and a rank's writer with 4 MiB of state."""

    def __init__(self, folder, machine):
        self.config = SnapshotConfig(str(folder / "pod"), "node")
        self.desired = DesiredPodState("job", 0, 1, DesiredAttempt(1, "127.0.0.1", 1), snapshots=self.config)
        self.shm = ShmStore(self.config, Path("/checkpoints"))
        self.warnings, self.writers = [], []
        self.loop = asyncio.new_event_loop()

        async def start():
            return snapshots.SnapshotManager(self.warn, str(folder / "no volume"), machine.proc)

        self.supervisor = self.loop.run_until_complete(start())
        threading.Thread(target=self.loop.run_forever, daemon=True).start()

    def warn(self, reason, message):
        self.warnings.append(f"{reason}: {message}")

    def apply_desired_state(self, **changes):
        self.desired = replace(self.desired, **changes)
        return self.supervisor.apply_desired_state(self.desired)

    def train(self):
        alone = SnapshotPlacement(ReplicatedState({}, frozenset(), frozenset()), None, None)
        state = {"model": torch.nn.Linear(1024, 1024)}
        self.writers.append(
            rank := writer.SnapshotWriter(SimpleNamespace(rank=0, size=1), self.shm, alone, state, self.warn)
        )
        if not rank.is_off:
            rank.take(1, 1, 60.0, dict)
            wait_for(lambda: rank.newest_step == 1, "the snapshot")
        return rank

    @property
    def held(self):
        return snapshot_slots.allocated_bytes(snapshot_slots.slots_in(Path(self.config.folder)))


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def pod(tmp_path, machine, monkeypatch):
    monkeypatch.setattr(snapshots, "_COUNT_SECONDS", 0.01)
    monkeypatch.setattr(snapshot_memory, "_MAX_CHECK_SECONDS", 0.01)
    pod = Pod(tmp_path, machine)
    yield pod
    for rank in pod.writers:
        rank.close(is_needed=True, has_failed=False)
    pod.supervisor.close()
    pod.loop.call_soon_threadsafe(pod.loop.stop)
    wait_for(lambda: not pod.loop.is_running(), "the loop")
    pod.loop.close()


def test_caches_are_not_counted_as_used(tmp_path, machine):
    machine.set(used=GIB, cache=3 * GIB)
    make_cgroup(old := Path(shutil.copytree(machine.proc, tmp_path / "old")), V1, "4:memory:/a", "/", "a")(0)
    for name, text in {"limit_in_bytes": 2**63 - 4096, "usage_in_bytes": 9, "stat": "total_active_file 2"}.items():
        (old / "fs" / "a" / f"memory.{name}").write_text(f"{text}\n")

    assert [cgroup.container_memory(each) for each in (machine.proc, old)] == [(4 * GIB, GIB), (None, 7)]


@pytest.mark.parametrize(
    ("request_bytes", "peak", "why"),
    [
        (None, {"used": 4 * GIB - 20 * MIB}, "only 20 MiB were left under the container's memory limit"),
        (2 * GIB, {"used": 2 * GIB + 1}, "the container used more memory than it requests"),
        (None, {"used": GIB, "limit": "max", "available": 6 * GIB}, "only 0 MiB were left on the node"),
    ],
    ids=["limit", "request", "neither"],
)
def test_a_late_peak_gets_the_memory_in_the_middle_of_a_step(pod, machine, request_bytes, peak, why):
    pod.apply_desired_state(snapshots=replace(pod.config, request_bytes=request_bytes))
    rank = pod.train()
    mapped = [os.open(path, os.O_RDONLY) for path in pod.shm.path.iterdir()]
    assert pod.held > 8 * MIB

    machine.set(**peak)

    wait_for(lambda: pod.warnings and not any(os.fstat(each).st_blocks for each in mapped), "the pages to go")
    rank.take(1, 2, 60.0, dict)
    assert (rank.affordable_interval, pod.held, pod.train().is_off) == (planning.NEVER, 0, True)
    assert pod.warnings == [
        f"SnapshotsOff: Snapshots gave back 8 MiB, since {why}. A fault now falls back to the newest checkpoint"
    ]
    for each in mapped:
        os.close(each)


def test_a_copy_that_is_being_read_stays_whole_until_then(pod, machine):
    pod.apply_desired_state()
    pod.train().close(is_needed=True, has_failed=False)
    [copy] = pod.shm.copies()
    body = snapshot_slots.open_for_restore(pod.shm.path, copy)
    content = bytes(body)

    machine.set(used=4 * GIB)

    wait_for(lambda: pod.warnings, "the shortage")
    assert (bytes(body) == content, pod.shm.copies()[0].header) == (True, copy.header)
    del body
    wait_for(lambda: not pod.held, "the rest to go")


def test_pinned_pages_are_unpinned_though_no_step_ends(pod, machine, monkeypatch):
    unpinned = []
    monkeypatch.setattr(writer, "accelerator_of", lambda _: torch.device("cuda"))
    monkeypatch.setattr(writer, "pin_slots", lambda *_: unpinned.clear())
    monkeypatch.setattr(writer, "unpin_slots", unpinned.append)
    pod.apply_desired_state()
    pod.train()

    machine.set(used=4 * GIB)

    wait_for(lambda: unpinned, "the rank to unpin")


RESUMED = TrainingProgress(1)
STEPPED = TrainingProgress(1, latest=StepMark(2, 0.0))
KILLED = (RankFailure(0, 137, 0.0, out_of_memory=True),)


@pytest.mark.parametrize("limit_bytes", [None, 0], ids=["no config", "no bytes"])
def test_snapshots_that_are_turned_off_go_once_the_next_attempt_has_resumed(pod, limit_bytes):
    pod.apply_desired_state()
    pod.train()
    off = None if limit_bytes is None else replace(pod.config, limit_bytes=0)

    for number, report in ((1, AttemptReport(1, failures=KILLED, progress=STEPPED)), (2, AttemptReport(2, alive=1))):
        desired = pod.apply_desired_state(snapshots=off, attempt=DesiredAttempt(number, "127.0.0.1", 1))
        pod.supervisor.observe_attempt(report, desired)
        assert pod.apply_desired_state().snapshots.folder == pod.config.folder
    assert (len(pod.shm.copies()), pod.shm.is_off, pod.shm.is_freed) == (1, True, False)

    pod.supervisor.observe_attempt(AttemptReport(2, alive=1, progress=STEPPED), desired)
    wait_for(lambda: not pod.held, "the memory")
    assert (pod.apply_desired_state().snapshots, pod.warnings) == (off, [])
    pod.apply_desired_state(snapshots=pod.config)
    assert not pod.shm.is_off


def test_ranks_that_failed_before_they_resumed_get_the_memory_first():
    assert snapshots.is_past_resuming(AttemptReport(2, failures=KILLED), None)
    assert not snapshots.is_past_resuming(AttemptReport(2, failures=KILLED, progress=RESUMED), None)


@pytest.mark.parametrize(
    ("exit_code", "log_tail", "is_off"),
    [
        (135, "", True),
        (1, "RuntimeError: DataLoader worker (pid 7) is killed by signal: Bus error.", True),
        (1, "RuntimeError: unable to write to file </torch_7_1_0>: No space left on device (28)", True),
        (1, "RuntimeError: unable to allocate shared memory(shm) for file </torch_7_1_0>: Success (0)", True),
        (1, "OSError: [Errno 28] No space left on device: '/data/cache'", False),
    ],
)
def test_a_crash_for_lack_of_shared_memory_does_not_repeat(pod, tmp_path, monkeypatch, exit_code, log_tail, is_off):
    monkeypatch.setattr(snapshots, "_SHARED_MEMORY", tmp_path)
    desired = pod.apply_desired_state()
    pod.train()

    pod.supervisor.observe_attempt(
        AttemptReport(1, failures=(RankFailure(0, exit_code, 0.0, log_tail),), progress=STEPPED), desired
    )

    assert len(pod.shm.copies()) == 1
    assert (pod.train().is_off, not pod.held, len(pod.warnings)) == (is_off, is_off, is_off)


def test_snapshots_go_to_a_volume_of_their_own_if_there_is_one(monkeypatch):
    monkeypatch.setattr(snapshots.SnapshotManager, "_watch_memory", lambda _: None)

    async def folder_with(volume):
        desired = DesiredPodState("job", 0, 1, snapshots=SnapshotConfig("/dev/shm/rtj-snapshots-uid", "node"))
        return snapshots.SnapshotManager(print, volume).apply_desired_state(desired).snapshots.folder

    assert asyncio.run(folder_with("/proc")) == "/proc/rtj-snapshots-uid"


@pytest.mark.parametrize(
    ("published", "answer"),
    [
        ([(True, {"0": 2, "1": 9})], True),
        ([(True, {"0": 2}), None], None),
        ([(False, {"0": 2})], None),
        ([(False, {"0": 1})], None),
        ([None, (False, {"0": 3})], False),
        ([(True, {"0": 1})], False),
    ],
)
def test_collectives_match_when_every_rank_has_ended_with_as_many(published, answer):
    assert collectives.counts_match({"0": 2}, published) is answer
