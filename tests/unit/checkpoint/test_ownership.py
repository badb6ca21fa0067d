"""Leases on a checkpoint path, and damaged records of its owner."""

from dataclasses import replace

import pytest

from trainer_sidecar.checkpoint import ownership
from trainer_sidecar.checkpoint.ownership import LeaseHolder, LeaseStatus, ObservedPathLease, PathLease, lease_status
from trainer_sidecar.checkpoint.storage import LocalStorage

ME = LeaseHolder("a/job", "new", "pod-1", pid=7)
NO_JOB = LeaseHolder(host="node-1", pid=7)


def observed(holder, is_running=None, age=1.0, watched=5.0, was_renewed=True):
    return ObservedPathLease(holder, is_running, age, watched, was_renewed)


@pytest.mark.parametrize(
    ("me", "other", "status"),
    [
        (ME, observed(replace(ME, host="pod-2")), LeaseStatus.FREE),
        (ME, observed(LeaseHolder("a/job", "old")), LeaseStatus.WAIT),
        (ME, observed(LeaseHolder("a/job", "old"), watched=61), LeaseStatus.FREE),
        (ME, observed(LeaseHolder("a/job", "old", is_stopping=True), age=20, watched=900), LeaseStatus.WAIT),
        (ME, observed(LeaseHolder("a/job", "old", is_stopping=True), age=31), LeaseStatus.FREE),
        (ME, observed(LeaseHolder("b/job", "other")), LeaseStatus.IN_USE),
        (ME, observed(NO_JOB), LeaseStatus.IN_USE),
        (NO_JOB, observed(LeaseHolder(host="node-2"), was_renewed=False), LeaseStatus.WAIT),
        (NO_JOB, observed(LeaseHolder(host="node-2"), age=16, was_renewed=False), LeaseStatus.FREE),
        (NO_JOB, observed(replace(NO_JOB, pid=8), age=7, was_renewed=False), LeaseStatus.FREE),
        (NO_JOB, observed(replace(NO_JOB, pid=8), is_running=False), LeaseStatus.FREE),
        (NO_JOB, observed(replace(NO_JOB, pid=8), is_running=True, age=999, was_renewed=False), LeaseStatus.IN_USE),
        (replace(NO_JOB, is_injected=True), observed(replace(NO_JOB, is_injected=True, pid=8)), LeaseStatus.FREE),
    ],
)
def test_who_may_take_a_path(me, other, status):
    assert lease_status(me, other) is status


def test_a_holder_on_another_machine_is_known_by_its_renewals(tmp_path):
    first, second = (
        PathLease(LocalStorage(tmp_path), NO_JOB),
        PathLease(LocalStorage(tmp_path), LeaseHolder(host="node-2")),
    )
    assert first.try_acquire() == (LeaseStatus.FREE, None)
    assert second.try_acquire()[0] is LeaseStatus.WAIT
    first._write()
    assert second.try_acquire()[0] is LeaseStatus.IN_USE
    first.release()
    first._thread.join()
    assert second.try_acquire()[0] is LeaseStatus.FREE
    second.release()


@pytest.mark.parametrize("text", [b"", b"[]", b'{"entries": 3}', b'{"entries": [{"number": 1e999}]}', b"\xff"])
def test_damaged_records_are_ignored(tmp_path, text):
    (tmp_path / "owner.json").write_bytes(text)
    assert ownership.read_owner(LocalStorage(tmp_path)) == ownership.PathOwner()
    (tmp_path / "lease-1.json").write_bytes(text)
    mine = PathLease(LocalStorage(tmp_path), ownership.holder_for_this_process("", "", is_injected=False))
    assert mine.try_acquire()[0] is LeaseStatus.FREE
    mine.release()
