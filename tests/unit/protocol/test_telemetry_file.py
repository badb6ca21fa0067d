"""The telemetry file, whose reader must survive anything that a rank puts in its place."""

import itertools
import math
import os
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import seeded
from trainer_sidecar.protocol import telemetry_file
from trainer_sidecar.protocol.profiling import read_request
from trainer_sidecar.protocol.rank import Stepped
from trainer_sidecar.protocol.telemetry_file import (
    FILE_BYTES,
    CrashTraceback,
    StallDetails,
    StepReader,
    TelemetryFile,
    TimingMetadata,
    read_heartbeat,
    read_message,
)


@pytest.fixture
def file(tmp_path):
    return TelemetryFile(str(tmp_path / "rank"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def read_all(path):
    reader = StepReader(path)
    return read_heartbeat(path), reader.new_timed_steps(), reader.new_session_steps(1), read_message(path, StallDetails)


def test_a_new_file_holds_nothing(file):
    assert read_all(file.path) == (None, None, [], None)


def test_each_slot_holds_its_newest_message(file):
    longest = CrashTraceback("\N{ROCKET}" * 4000)
    for message in (StallDetails(stack="a long stack"), longest, StallDetails(stack="short")):
        file.publish(message)
    found = [read_message(file.path, kind) for kind in (StallDetails, CrashTraceback, TimingMetadata)]
    assert found == [StallDetails(stack="short"), longest, None]


def test_a_message_that_is_too_long_leaves_the_last_one(file):
    file.publish(StallDetails(stack="short"))
    with pytest.raises(ValueError, match="the limit is"):
        file.publish(StallDetails(stack="x" * FILE_BYTES))
    assert read_message(file.path, StallDetails).stack == "short"


def test_a_torn_message_is_not_read(file):
    file.publish(StallDetails(stack="before"))
    with open(file.path, "r+b") as raw:
        raw.seek(raw.read().index(b"before"))
        raw.write(b"aft")
    assert read_message(file.path, StallDetails) is None


def test_each_step_is_read_once_and_by_its_own_session(file):
    reader = StepReader(file.path)
    for session, number in [(1, 50), (2, 1), (1, 51), (2, 2)]:
        file.add_session_step(session, Stepped(number, 0.5))
    assert [step.step for step in reader.new_session_steps(2)] == [1, 2]
    assert reader.new_session_steps(2) == []


@seeded()
@given(st.lists(st.floats() | st.just(1.0), min_size=1, max_size=7), st.integers(0, FILE_BYTES) | st.just(FILE_BYTES))
def test_a_file_of_any_content(folder, numbers, size):
    pattern = struct.pack(f"{len(numbers)}d", *numbers)
    (folder / "rank").write_bytes((pattern * (size // len(pattern) + 1))[:size])

    record, timed, steps, _ = read_all(str(folder / "rank"))

    assert record is None or all(map(math.isfinite, vars(record).values()))
    assert all(math.isfinite(step.seconds) for step in (*(timed or ()), *steps))


def make_sparse(path):
    path.touch()
    os.truncate(path, 1 << 34)


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (make_sparse, "is longer than the limit of"),
        (os.mkfifo, "is not a regular file"),
        (lambda path: path.symlink_to("/dev/zero"), "is not a regular file"),
    ],
)
def test_a_huge_or_endless_file_blocks_no_reader(tmp_path, make, why):
    for name in ("rank", "request"):
        make(tmp_path / name)

    assert not any(read_all(str(tmp_path / "rank")))
    with pytest.raises(OSError, match=why):
        read_request(str(tmp_path))


def test_a_full_disk_shows_when_the_file_is_created(tmp_path, monkeypatch):
    monkeypatch.setattr(telemetry_file.os, "write", lambda fd, data: 4096)
    with pytest.raises(OSError, match="no room"):
        TelemetryFile(str(tmp_path / "rank"))


def test_rows_that_the_rank_overwrites_while_the_reader_is_held_up_are_not_read(file, monkeypatch):
    def step():
        number = next(numbers)
        file.add_session_step(1, Stepped(number, number, number, number))

    def read_slowly(fd, size, offset):
        start = pread(fd, 8, offset)
        for _ in range(100 if size > 8 else 0):
            step()
        return start + pread(fd, size - 8, offset + 8)

    numbers, pread, reader = itertools.count(1), os.pread, StepReader(file.path)
    for _ in range(1000):
        step()
    with monkeypatch.context() as held_up:
        held_up.setattr(telemetry_file.os, "pread", read_slowly)
        steps = reader.new_session_steps(1)
    steps += reader.new_session_steps(1)

    assert [each.step for each in steps] == list(range(steps[0].step, 1101))


def test_a_rank_that_is_killed_while_it_writes_leaves_whole_steps_up_to_its_last(file):
    script = (
        "import itertools, sys\n"
        "from trainer_sidecar.protocol.telemetry_file import Stepped, TelemetryFile\n"
        "file = TelemetryFile(sys.argv[1])\n"
        "for n in itertools.count(1):\n"
        "    file.add_session_step(1, Stepped(n, n, n, n))\n"
        "    file.record.evidence, file.record.steps = 1, n\n"
    )
    reader, steps = StepReader(file.path), []
    with subprocess.Popen([sys.executable, "-c", script, file.path]) as rank:
        try:
            while len(steps) < 20_000 and rank.poll() is None:
                steps += reader.new_session_steps(1)
        finally:
            rank.kill()
    steps += reader.new_session_steps(1)

    assert all(each.step == each.seconds == each.saving_seconds == each.time for each in steps)
    assert all(earlier.step < later.step for earlier, later in itertools.pairwise(steps))
    assert steps[-1].step - read_heartbeat(file.path).steps in (0, 1)


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_a_rank_never_writes_through_a_link_in_its_files_place(tmp_path, link):
    (other := tmp_path / "other").write_text("kept")
    link(other, tmp_path / "rank")

    TelemetryFile(str(tmp_path / "rank")).record.evidence = 1

    assert (other.read_text(), read_heartbeat(str(tmp_path / "rank")).evidence) == ("kept", 1)
