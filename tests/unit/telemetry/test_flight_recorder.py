"""Reading torch's flight recorders. NCCL's is modelled on torch's source."""

import json
from types import SimpleNamespace

import pytest

from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.telemetry.flight_recorder import FlightRecorder, live_groups, set_env_defaults


class ProcessGroupNCCL:
    def __init__(self, uid, issued):
        self.uid, self.issued = uid, issued
        self._device_types = ["cuda"]

    def _get_backend(self, device):
        return self

    def _get_sequence_number_for_group(self):
        return self.issued


class ProcessGroupGloo(ProcessGroupNCCL):
    pass


def recorder_of(groups, statuses, on_gloo=False, entries=None):
    names = [f"last_{what}_collective" for what in ("enqueued", "started", "completed")]

    def dump(with_entries, only_active):
        counts = {key: dict(zip(names, map(str, status), strict=True)) for key, status in statuses.items()}
        assert entries is not None or not with_entries
        return json.dumps({"pg_status": counts, "entries": entries if with_entries else []}).encode()

    world = SimpleNamespace(pg_names=groups, pg_group_ranks={group: {4: 0, 5: 1} for group in groups})
    recorder = FlightRecorder(*((dump, None) if on_gloo else (None, dump)), lambda: live_groups(world))
    recorder.poll()
    return recorder


def test_on_a_gpu_only_finished_collectives_are_progress_and_queued_ones_are_a_wait():
    group, statuses = ProcessGroupNCCL(uid=2, issued=7), {2: (7, -1, 7)}
    recorder = recorder_of({group: "5"}, statuses)
    assert recorder.describe(0) == (False, (CollectiveCounts("nccl:5@4", 7, 7, 7),))

    group.issued, statuses[2] = 12, (12, 8, 7)
    assert (recorder.poll(), recorder.device_waits) == (False, True)
    assert recorder.describe(0) == (False, (CollectiveCounts("nccl:5@4", 12, 8, 7),))

    statuses[2] = (12, 9, 8)
    assert recorder.poll()


@pytest.mark.parametrize(
    ("counts", "waits", "sequences"),
    [
        ((90, -1, 90), False, (CollectiveCounts("nccl:0@4", 7, 7, 7),)),
        ((91, -1, 90), True, ()),
        ((7, -1, 90), True, (CollectiveCounts("nccl:0@4", 7, 6, 6),)),
    ],
)
def test_sends_and_receives_are_a_wait_but_not_counted(counts, waits, sequences):
    recorder = recorder_of({ProcessGroupNCCL(uid=0, issued=7): "0"}, {0: counts})
    assert (recorder.device_waits, recorder.describe(0)) == (waits, (False, sequences))


def test_a_destroyed_group_is_not_waited_for_and_an_unused_one_is_at_zero():
    recorder = recorder_of({ProcessGroupNCCL(uid=1, issued=0): "0"}, {0: (9, -1, 3)})
    assert recorder.describe(0) == (False, (CollectiveCounts("nccl:0@4", 0, 0, 0),))
    assert not recorder.device_waits


@pytest.mark.parametrize(
    ("own", "size"), [({}, "2000"), ({"TORCH_FR_BUFFER_SIZE": "9"}, "9"), ({"TORCH_NCCL_TRACE_BUFFER_SIZE": "9"}, None)]
)
def test_the_recorder_is_on_and_nccls_threads_are_named_unless_the_user_has_chosen(own, size):
    set_env_defaults(env := dict(own))
    assert (env.get("TORCH_FR_BUFFER_SIZE"), env["NCCL_SET_THREAD_NAME"]) == (size, "1")


@pytest.mark.parametrize(("retired", "finished"), [(True, 11), (False, 10)])
def test_on_gloo_the_entries_decide_since_collectives_finish_out_of_order(retired, finished):
    entry = {"process_group": ["3", ""], "pg_id": 1, "is_p2p": False}
    entries = [
        {**entry, "collective_seq_id": 10, "retired": True},
        {**entry, "collective_seq_id": 11, "retired": retired},
    ]
    recorder = recorder_of({ProcessGroupGloo(None, 12): "3"}, {1: (12, -1, 11)}, True, entries)
    assert recorder.describe(0) == (not retired, (CollectiveCounts("gloo:3@4", 11, 11, finished),))


@pytest.mark.parametrize("dumps", [(None, None), (lambda: b"", max)])
def test_a_torch_whose_internals_have_changed_gives_no_evidence(dumps):
    recorder = FlightRecorder(*dumps, lambda: live_groups(object()))
    assert (recorder.poll(), recorder.describe(0)) == (False, (False, ()))
