"""What a supervisor makes of a rank's marks, on a simulated GPU that runs only when it is told to."""

import ctypes
import os
from collections import deque
from types import SimpleNamespace

import pytest

from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.protocol.telemetry_file import HeartbeatRecord, StallDetails, TelemetryFile, read_gpu_position
from trainer_sidecar.supervisor.monitor.observer import RankObserver
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess
from trainer_sidecar.telemetry import cuda as cuda_module
from trainer_sidecar.telemetry.cuda import GpuMarks

STUCK = None


class Gpu:
    """The driver's functions, and one stream."""

    def __init__(self):
        self.queue, self.is_capturing = deque(), False

    def __getattr__(self, function):
        return lambda *_: 0

    def cuMemHostGetDevicePointer_v2(self, address, words, flags):
        address._obj.value = ctypes.addressof(words)
        return 0

    def cuStreamWriteValue32_v2(self, stream, address, value, flags):
        self.queue.append((address.value, value.value))
        return 0

    def run(self, writes=10**9):
        while writes and self.queue and self.queue[0] is not STUCK:
            address, value = self.queue.popleft()
            ctypes.c_uint32.from_address(address).value, writes = value, writes - 1


class Rank:
    def __init__(self, folder):
        self.gpu, self._now = Gpu(), 0
        cuda = SimpleNamespace(
            current_stream=lambda gpu: SimpleNamespace(cuda_stream=0),
            is_current_stream_capturing=lambda: self.gpu.is_capturing,
        )
        self.marks = GpuMarks(SimpleNamespace(cuda=cuda), self.gpu, 0)
        self.gpu.run()
        self.record = HeartbeatRecord(gpu_page_fd=self.marks.fd)
        self._file = TelemetryFile(str(folder / "rank"))
        self._process = TorchProcess(0, os.getpid(), 0, self._file.path, self.record)
        self._observer = RankObserver(os.getpid())

    def after(self, seconds, details=lambda now: StallDetails(), writes=10**9, has_gil=True):
        """Return whether it waits, and for how long it is stalled. The GPU makes so many `writes` a second."""
        for _ in range(seconds):
            self._now = self.record.detailed_at = self._now + 1
            self._file.publish(details(self._now))
            if has_gil:
                self.marks.check()
            self.gpu.run(writes)
            state = self._observer.state(0, self._process, self._now, self._now)
        return state.waiting, state.stalled_seconds


@pytest.fixture
def rank(tmp_path):
    return Rank(tmp_path)


@pytest.mark.parametrize("has_queued", [False, True])
def test_a_gpu_that_is_stuck_before_a_wait_is_stalled(rank, has_queued):
    rank.gpu.queue.append(STUCK)
    if has_queued:
        rank.record.device_waits = True
        rank.marks.set_waiting(True)
        rank.marks.set_waiting(False)
    assert rank.after(11) == (has_queued, 10)


def test_a_gpu_that_is_stuck_within_a_wait_is_waiting_with_no_recorder_and_no_gil(rank):
    rank.marks.set_waiting(True)
    rank.gpu.queue.append(STUCK)
    rank.marks.set_waiting(False)
    assert rank.after(11, lambda now: StallDetails(is_launching=True), has_gil=False) == (True, 0)


def test_a_stuck_gpu_whose_collective_is_known_to_have_started_is_waiting(rank):
    rank.gpu.queue.append(STUCK)
    assert rank.after(11, lambda now: StallDetails(sequences=(CollectiveCounts("nccl:0@0", 9, 8, 7),))) == (True, 0)


def test_a_launch_that_keeps_the_gil_is_a_stall(rank):
    assert rank.after(11, lambda now: StallDetails(is_launching=True), has_gil=False) == (False, 10)


def test_a_gpu_that_is_many_steps_behind_is_not_stalled(rank):
    for _ in range(50):
        rank.marks.after_step()
    assert rank.after(45, writes=1) == (False, 0)


def test_slow_steps_that_are_queued_right_after_very_fast_ones_still_show_progress(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(cuda_module, "time", clock)
    rank = Rank(tmp_path)
    for _ in range(6000):
        clock.now += 0.001
        rank.marks.after_step()
    rank.gpu.run()

    for _ in range(800):
        rank.marks.after_step()

    assert 45 < len(rank.gpu.queue) < 200
    assert rank.after(45, writes=1) == (False, 0)


@pytest.mark.parametrize("is_stream_blocked", [False, True])
def test_a_host_that_works_with_a_receive_open_is_neither_waiting_nor_stalled(rank, is_stream_blocked):
    rank.record.device_waits = True
    rank.gpu.queue += [STUCK] * is_stream_blocked
    assert rank.after(150, lambda now: StallDetails(stack=str(now * is_stream_blocked))) == (False, 0)


def test_a_host_that_synchronises_with_a_collective_open_is_waiting(rank):
    rank.record.device_waits = True
    assert rank.after(3, lambda now: StallDetails(is_synchronizing=True)) == (True, 0)


def test_only_waits_are_marked_within_a_capture(rank):
    rank.marks.before_capture()
    rank.marks.check()
    rank.gpu.is_capturing = True
    rank.marks.after_step()
    rank.marks.check()
    rank.marks.set_waiting(True)
    assert [value for _, value in rank.gpu.queue] == [1]

    rank.gpu.is_capturing = False
    rank.marks.after_step()
    assert len(rank.gpu.queue) == 2


def test_waits_that_come_too_fast_are_not_marked(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(cuda_module, "time", clock)
    rank = Rank(tmp_path)

    def marked(seconds, rate):
        rank.gpu.run()
        for _ in range(seconds * rate):
            clock.now += 1 / rate
            rank.marks.set_waiting(True)
            rank.marks.set_waiting(False)
        return len(rank.gpu.queue) // 2

    assert marked(6, 100) == 600
    marked(11, 1000)
    assert marked(6, 1000) == 0
    marked(11, 100)
    assert marked(6, 100) == 600


def test_a_descriptor_that_the_script_has_reused_is_not_read():
    reader, writer = os.pipe()
    assert read_gpu_position(os.getpid(), reader) is None
    os.close(reader)
    os.close(writer)


@pytest.mark.parametrize(
    ("files", "is_launching"),
    [
        (["triton_heuristics.py", "<string>", "static_triton_launcher.py"], True),
        (["triton_heuristics.py", "<string>"], True),
        (["triton_heuristics.py", "autotune_cache.py"], False),
    ],
)
def test_inductors_launches_are_known_by_their_frames(files, is_launching):
    paths = [name if name == "<string>" else f"/lib/torch/_inductor/runtime/{name}" for name in files]
    assert stacks.is_launching([stacks.Frame(path, 1, "run") for path in paths]) == is_launching
