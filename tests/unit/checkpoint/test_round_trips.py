"""State of all kinds through a save and a restore, in one process."""

import collections
import errno
import os
import shutil
import stat
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.distributed.checkpoint import filesystem
from torch.utils.data import DataLoader

from trainer_sidecar import Training
from trainer_sidecar.checkpoint import RestoreError, newest_checkpoint, storage
from trainer_sidecar.checkpoint.dedup import plan_key_renames

VERSION_1 = Path(__file__).with_name("version_1")


class Box:
    """An object whose state dict is whatever value it was given."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def save(path, **state):
    with Training(state, path=path) as training:
        training.save()


def restore(path, **state):
    with Training(state, path=path):
        pass


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(6.0).reshape(2, 3).t(),
        torch.arange(10)[3:8:2],
        torch.ones(1, 3).expand(4, 3),
        torch.arange(24.0).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.arange(600_000.0).reshape(2, -1).t(),
        torch.tensor([1.5, 2.5], dtype=torch.bfloat16),
        torch.tensor([1 + 2j]).conj(),
        torch.tensor([True, False]),
        torch.tensor(7, dtype=torch.int16),
        torch.zeros(0, 3),
        torch.eye(3).to_sparse(),
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_tensors_come_back_exactly(tmp_path, tensor):
    save(tmp_path, box=Box({"tensor": tensor}))
    restore(tmp_path, box=(box := Box()))
    torch.testing.assert_close(box.state["tensor"], tensor, rtol=0, atol=0)


def test_structure_comes_back_exactly(tmp_path):
    one, two = torch.ones(2), torch.zeros(2)
    state = {1: one, "1": two, "again": one, "empty": {}, "queue": collections.deque([SimpleNamespace(x=two + 5)], 3)}
    save(tmp_path, box=Box(state))
    restore(tmp_path, box=(box := Box({"stale": 1})))
    assert list(box.state) == list(state)
    assert box.state[1] is box.state["again"]
    assert (box.state[1].tolist(), box.state["1"].tolist()) == ([1, 1], [0, 0])
    assert (box.state["queue"].maxlen, box.state["queue"][0].x.tolist()) == (3, [5, 5])


def test_lazy_and_compiled_modules_fit_plain_ones(tmp_path):
    model = nn.Linear(3, 2)
    save(tmp_path, model=torch.compile(model, backend="eager"))
    restore(tmp_path, model=(lazy := nn.LazyLinear(2)))
    assert torch.equal(lazy.weight, model.weight)


def two_layers(width=2, optimizer=torch.optim.Adam, bias=True):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, width, bias=bias))
    return {"model": model, "optimizer": optimizer(model.parameters())}


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda: two_layers(width=3), r"model.1.weight has shape \[3, 2\], but \[2, 2\]"),
        (lambda: two_layers(bias=False), "the checkpoint has '1.bias', which model lacks"),
        (lambda: two_layers(optimizer=torch.optim.SGD), "optimizer is SGD, but Adam"),
        (lambda: {**two_layers(), "average": Box()}, "state has 'average', which the checkpoint lacks"),
    ],
)
def test_nothing_is_loaded_into_a_run_that_does_not_fit(tmp_path, changed, why):
    save(tmp_path, **two_layers())
    state = changed()
    before = state["model"][0].weight.clone()
    with pytest.raises(RestoreError, match=why):
        restore(tmp_path, **state)
    assert torch.equal(state["model"][0].weight, before)


def test_an_object_that_refuses_its_state_is_named(tmp_path):
    save(tmp_path, box=Box({}))
    refusing = Box()
    refusing.load_state_dict = lambda state: state["new field"]
    with pytest.raises(RestoreError, match=r"'box' cannot load .* KeyError: 'new field'"):
        restore(tmp_path, box=refusing)


def test_state_that_cannot_be_pickled_is_named(tmp_path, capsys):
    save(tmp_path, box=Box({"lock": threading.Lock()}))
    assert "cannot take the state of 'box'" in capsys.readouterr().err


def test_a_full_disk_is_named_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    def open_on_a_full_disk(path, mode):
        return open("/dev/full" if path.suffix == ".distcp" else path, mode)

    monkeypatch.setattr(storage, "open", open_on_a_full_disk, raising=False)
    save(tmp_path, box=Box({"big": torch.ones(100_000)}))
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err
    assert not list(tmp_path.glob("epoch-*"))


def test_files_follow_the_umask(tmp_path):
    previous = os.umask(0o002)
    try:
        save(tmp_path, **two_layers())
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.rglob("*")} == {0o664, 0o775}


def test_only_tensors_that_differ_are_stored_again():
    held = [{"same": b"s", "own": own} for own in (b"a", b"b", b"a", b"b")]
    assert plan_key_renames(held) == [{}, {"own": "own@rank1"}, {}, {"own": "own@rank1"}]


def train_the_fixtures_model(path, steps):
    """`version_1` is this at two steps. Never write it again: it stands for checkpoints that users already have."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    seen = Box([])
    loader = DataLoader(torch.tensor([[1.0], [2.0], [4.0]]))
    with Training({"model": model, "optimizer": optimizer, "seen": seen}, loader, path=path) as training:
        first_step = training.step
        for batch in training.batches(steps):
            model(batch).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.state.append(batch.item())
    return first_step, model.weight.item(), seen.state


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    assert newest_checkpoint(tmp_path).name == "epoch-000001-step-000000002"
    assert train_the_fixtures_model(tmp_path, 3) == (2, -(1 + 2.5 + 5.25), [1, 2, 4])


def test_no_stored_file_names_a_module_of_rtj(tmp_path):
    """Otherwise moving a class would make checkpoints unreadable."""
    train_the_fixtures_model(tmp_path, 2)

    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert contents and not any(b"trainer_sidecar" in content for content in contents)


def test_a_save_does_not_use_the_copies_that_wait_only_for_the_current_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delattr(filesystem, "_OverlappingCpuLoader")
    save(tmp_path, model=nn.Linear(1, 1))
    assert newest_checkpoint(tmp_path)


@pytest.mark.parametrize("kind", [torch.AcceleratorError, RuntimeError])
def test_an_error_of_the_gpus_in_a_restore_is_one_that_a_restart_may_fix(tmp_path, kind):
    class OnABadGpu(Box):
        def load_state_dict(self, state):
            raise kind("CUDA error: uncorrectable ECC error encountered")

    with Training({"box": Box(1)}, path=tmp_path) as training:
        training.save()

    with pytest.raises(Exception, match="ECC error") as raised, Training({"box": OnABadGpu()}, path=tmp_path):
        pass
    assert not isinstance(raised.value, RestoreError)


def test_an_optimizer_keeps_the_tensors_that_a_cuda_graph_may_have_captured(tmp_path):
    def train(steps, lr):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(lr))
        for _ in range(steps):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
        captured = [optimizer.param_groups[0]["lr"], *optimizer.state[model.bias].values()]
        with Training({"model": model, "optimizer": optimizer}, path=tmp_path) as training:
            training.save()
        live = [optimizer.param_groups[0]["lr"], *optimizer.state[model.bias].values()]
        assert [*map(id, live)] == [*map(id, captured)]
        return [each.tolist() for each in captured]

    first = train(steps=3, lr=0.125)
    assert train(steps=1, lr=0.125) == first
    assert train(steps=1, lr=0.5) == [0.5, *first[1:]]


def test_optimizer_state_that_starts_as_one_tensor_or_as_the_weights_is_restored_separately(tmp_path):
    def restored(change):
        model = nn.Linear(1, 1, bias=False)
        optimizer, zeros = torch.optim.SGD(model.parameters()), torch.zeros(1, 1)
        nn.init.ones_(model.weight)
        optimizer.state[model.weight] = {"a": zeros, "b": zeros, "start": model.weight.data, **change}
        with Training({"model": model, "optimizer": optimizer}, path=tmp_path) as training:
            training.save()
        return [each.item() for each in (model.weight, *optimizer.state[model.weight].values())]

    later = {name: torch.full((1, 1), value) for name, value in {"a": 2.0, "b": 3.0, "start": 4.0}.items()}
    assert restored(later) == restored({}) == [1, 2, 3, 4]
