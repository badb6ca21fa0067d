"""Finding steps through torch's optimizer hooks."""

from types import SimpleNamespace

import pytest
import torch
from torch.optim import optimizer as optimizer_module

from trainer_sidecar.telemetry import steps


@pytest.fixture
def hooked(monkeypatch):
    for name in ("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"):
        monkeypatch.setattr(optimizer_module, name, type(getattr(optimizer_module, name))())
    hooked = SimpleNamespace(updates=[], compiled=steps.CompiledUpdateFlag())
    steps.install_optimizer_hooks(
        torch, hooked.compiled, lambda _: None, lambda is_new, _: hooked.updates.append(is_new)
    )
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
