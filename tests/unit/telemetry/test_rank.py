"""What a rank finds out about itself from torch. NCCL is modelled on torch's source."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.optim import optimizer as optimizer_module

from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.protocol.stacks import Frame
from trainer_sidecar.telemetry import steps
from trainer_sidecar.telemetry.flight_recorder import FlightRecorder, live_groups, set_env_defaults
from trainer_sidecar.telemetry.rank import RankTelemetry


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


def recorder_of(groups, statuses, dump_name="_dump_nccl_trace_json", entries=None):
    names = [f"last_{what}_collective" for what in ("enqueued", "started", "completed")]

    def dump(with_entries, only_active):
        counts = {key: dict(zip(names, map(str, status), strict=True)) for key, status in statuses.items()}
        assert entries is not None or not with_entries
        return json.dumps({"pg_status": counts, "entries": entries if with_entries else []}).encode()

    world = SimpleNamespace(pg_names=groups, pg_group_ranks={group: {4: 0, 5: 1} for group in groups})
    recorder = FlightRecorder(SimpleNamespace(**{dump_name: dump}), lambda: live_groups(world))
    recorder.poll()
    return recorder


def test_on_a_gpu_only_finished_collectives_are_beats_and_queued_ones_are_a_wait():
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
    recorder = recorder_of({ProcessGroupGloo(None, 12): "3"}, {1: (12, -1, 11)}, "_dump_fr_trace_json", entries)
    assert recorder.describe(0) == (not retired, (CollectiveCounts("gloo:3@4", 11, 11, finished),))


@pytest.mark.parametrize("c10d", [None, SimpleNamespace(_dump_fr_trace_json=lambda: b"", _dump_nccl_trace_json=max)])
def test_a_torch_that_is_not_as_we_know_it_gives_no_evidence(c10d):
    recorder = FlightRecorder(c10d, lambda: live_groups(object()))
    assert (recorder.poll(), recorder.describe(0)) == (False, (False, ()))


@pytest.fixture
def hooked(monkeypatch):
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(optimizer_module, name, type(getattr(optimizer_module, name))())
    hooked = SimpleNamespace(updates=[], compiled=steps.CompiledUpdateFlag())
    steps.watch(torch, hooked.updates.append, hooked.compiled)
    yield hooked
    torch.compiler.reset()


def parameters():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.ones(1)
    return [weight]


def test_a_compiled_optimizer_is_counted(hooked):
    step = torch.compile(torch.optim.SGD(parameters(), lr=0.1).step, backend="eager")
    for _ in range(3):
        step()
    assert hooked.updates == [True] * 3


def test_an_optimizer_that_is_called_once_for_each_group_as_under_zero_makes_one_step(hooked):
    optimizer = torch.optim.SGD([{"params": parameters()}, {"params": parameters()}], lr=0.1)
    groups = optimizer.param_groups
    for _ in range(10):
        for group in groups:
            optimizer.param_groups = [group]
            optimizer.step()
    assert hooked.updates == [True, False] * 10


def test_an_optimizer_that_compiles_to_one_graph_still_does(hooked):
    class Own(torch.optim.Optimizer):
        def step(self):
            self.param_groups[0]["params"][0].grad.add_(1)

    optimizer = Own(parameters(), {})
    step = torch.compile(lambda: optimizer.step(), backend="eager", fullgraph=True)
    for _ in range(2):
        hooked.compiled.has_updated = False
        step()
        assert hooked.compiled.has_updated


def test_a_long_stack_keeps_its_innermost_frame_and_the_scripts():
    library = [Frame(f"/opt/lib/python3.12/site-packages/torch/{'x' * 50}.py", n, "call", "y" * 99) for n in range(40)]
    frames = [Frame("<string>", 1, "<module>"), Frame("/app/train.py", 7, "main", "model(batch)"), *library]

    text = stacks.render(frames)

    assert len(text) <= stacks.MAX_CHARACTERS
    assert text.startswith('  File "/app/train.py", line 7, in main\n    model(batch)\n')
    assert text.endswith("line 39, in call\n")


@pytest.mark.parametrize(("source", "waits"), [("work.wait()", True), ("os.wait()", False), ("time.sleep(9)", False)])
def test_a_native_wait_is_a_wait_for_a_peer(source, waits):
    assert stacks.is_waiting([Frame("train.py", 1, "main", source)], has_peers=True) == waits


def test_the_replay_of_a_graph_is_a_beat():
    class Graph:
        def replay(self):
            return self

    probe, graph = RankTelemetry(), Graph()
    probe._watch_graphs(Graph)
    assert graph.replay() is graph
    assert probe._compiled.has_updated


def test_inductors_generated_code_is_not_taken_for_the_scripts():
    library = [Frame(f"/opt/site-packages/torch/{'x' * 90}.py", line, "call") for line in range(30)]
    generated = [Frame("/tmp/torchinductor_root/ab/cab.py", 1, "call"), Frame("<string>", 5, "launcher")]
    assert "train.py" in stacks.render([Frame("/app/train.py", 7, "main"), *library, *generated, library[0]])
