from dataclasses import replace

import pytest

from trainer_sidecar.checkpoint import lease, owners
from trainer_sidecar.checkpoint.lease import Holder, Lease, Sighting, Verdict, judge

ME = Holder("a/job", "new", "pod-1", pid=7)
PLAIN = Holder(host="node-1", pid=7)


def seen(holder, is_running=None, age=1.0, watched=5.0, was_renewed=True):
    return Sighting(holder, is_running, age, watched, was_renewed)


@pytest.mark.parametrize(
    ("me", "other", "verdict"),
    [
        (ME, seen(replace(ME, host="pod-2")), Verdict.GONE),
        (ME, seen(Holder("a/job", "old")), Verdict.WAIT),
        (ME, seen(Holder("a/job", "old"), watched=61), Verdict.GONE),
        (ME, seen(Holder("a/job", "old", is_stopping=True), age=20, watched=900), Verdict.WAIT),
        (ME, seen(Holder("a/job", "old", is_stopping=True), age=31), Verdict.GONE),
        (ME, seen(Holder("b/job", "other")), Verdict.IN_USE),
        (ME, seen(PLAIN), Verdict.IN_USE),
        (PLAIN, seen(Holder(host="node-2"), was_renewed=False), Verdict.WAIT),
        (PLAIN, seen(Holder(host="node-2"), age=16, was_renewed=False), Verdict.GONE),
        (PLAIN, seen(replace(PLAIN, pid=8), age=7, was_renewed=False), Verdict.GONE),
        (PLAIN, seen(replace(PLAIN, pid=8), is_running=False), Verdict.GONE),
        (PLAIN, seen(replace(PLAIN, pid=8), is_running=True, age=999, was_renewed=False), Verdict.IN_USE),
        (replace(PLAIN, is_injected=True), seen(replace(PLAIN, is_injected=True, pid=8)), Verdict.GONE),
    ],
)
def test_who_may_take_a_path(me, other, verdict):
    assert judge(me, other) is verdict


def test_a_holder_on_another_machine_is_known_by_its_renewals(tmp_path):
    first, second = Lease(tmp_path, PLAIN), Lease(tmp_path, Holder(host="node-2"))
    assert first.try_to_take() == (Verdict.GONE, None)
    assert second.try_to_take()[0] is Verdict.WAIT
    first._write()
    assert second.try_to_take()[0] is Verdict.IN_USE
    first.release()
    first._thread.join()
    assert second.try_to_take()[0] is Verdict.GONE
    second.release()


@pytest.mark.parametrize("text", [b"", b"[]", b'{"entries": 3}', b'{"entries": [{"number": 1e999}]}', b"\xff"])
def test_damaged_records_count_for_nothing(tmp_path, text):
    assert owners.decode(text) == owners.Owner()
    (tmp_path / "lease-1.json").write_bytes(text)
    mine = Lease(tmp_path, lease.this_process("", "", is_injected=False))
    assert mine.try_to_take()[0] is Verdict.GONE
    mine.release()
