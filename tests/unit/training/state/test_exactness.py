"""Scripts in one process, stopped and started again: each must end as it does undisturbed, or be refused at once."""

import copy
import functools
import gc
import shutil
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

from tests.unit.checkpoint.test_round_trips import VERSION_1, Box
from trainer_sidecar import Training
from trainer_sidecar.checkpoint import dcp_io, dedup
from trainer_sidecar.training.state import hyperparameters
from trainer_sidecar.training.state.unsaved import StateError

pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def frozen_imports():
    """Keep imported objects out of the search for optimizers, as in a warm rank. That makes the tests faster."""
    gc.freeze()
    yield
    gc.unfreeze()


class Fault(Exception):
    pass


class ScriptRun:
    """One start of a script. It saves step `fault`, and fails in the next."""

    def __init__(self, path=None, fault=None):
        torch.manual_seed(0)
        self.path, self.fault = path, fault
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.1), nn.Linear(4, 1))
        self.rates = {}

    def training(self, **state):
        self.entered = Training({"model": self.model, **state}, path=self.path, interval="1h")
        return self.entered

    def steps(self, total):
        for step in self.entered.batches(total):
            if step == self.fault:
                raise Fault
            if step + 1 == self.fault:
                self.entered.save()
            yield step

    def loss(self):
        return self.model(torch.randn(5, 3).to(self.model[0].weight.dtype)).square().mean()

    def update(self, optimizer):
        self.loss().backward()
        optimizer.step()
        self.rates[self.entered.step] = float(optimizer.param_groups[0]["lr"])
        self.model.zero_grad()


def start(script, path=None, fault=None, **arguments):
    run = ScriptRun(path, fault)
    if fault is None:
        run.result = script(run, **arguments)
    else:
        with pytest.raises(Fault):
            script(run, **arguments)
    return run


def outcome(run):
    return {name: (each.dtype, each.tolist()) for name, each in run.model.state_dict().items()}, run.result


class WithMasterWeights(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight] or {
                "copy": weight.float(),
                "signs": torch.zeros(1, dtype=torch.int8),
                "kind": "a",
            }
            assert (state["signs"].dtype, state["kind"]) == (torch.int8, "a")
            weight.copy_(state["copy"].sub_(0.01 * weight.grad.float()))
            self.state[weight] = state


class Wrapper:
    def __init__(self, **parts):
        self.parts = parts

    def state_dict(self):
        return {name: copy.deepcopy(each.state_dict()) for name, each in self.parts.items()}

    def load_state_dict(self, state):
        for name, each in self.parts.items():
            each.load_state_dict(state[name])


def on_bf16(run, kind=WithMasterWeights, is_wrapped=False):
    optimizer = kind(run.model.bfloat16().parameters())
    with run.training(optimizer=Wrapper(inner=optimizer) if is_wrapped else optimizer):
        for _ in run.steps(9):
            run.update(optimizer)
    return repr([{key: getattr(each, "dtype", each) for key, each in one.items()} for one in optimizer.state.values()])


def channels_last(run):
    run.model = nn.Sequential(nn.Conv2d(3, 2, 2)).to(memory_format=torch.channels_last)
    run.loss = lambda: run.model(torch.randn(2, 3, 4, 4)).square().mean()
    optimizer = torch.optim.Adam(run.model.parameters(), fused=True)
    with run.training(optimizer=optimizer):
        for _ in run.steps(9):
            run.update(optimizer)


def unfreezing(run, where, rate=0.001):
    run.model[0].requires_grad_(False)
    optimizer = torch.optim.AdamW(run.model[1:].parameters(), lr=0.01)

    def unfreeze():
        run.model[0].requires_grad_(True)
        run.model[1].eval()
        optimizer.add_param_group({"params": run.model[0].parameters(), "lr": rate})

    is_unfrozen = False
    with run.training(optimizer=optimizer):
        for total in (3, 9):
            for step in run.steps(total):
                if (where == "at a step" and step == 4) or (where == "by a flag" and step >= 4 and not is_unfrozen):
                    is_unfrozen = not unfreeze()
                run.update(optimizer)
            if (where == "between" and total == 3) or (where == "if missing" and len(optimizer.param_groups) == 1):
                unfreeze()
    return [group["lr"] for group in optimizer.param_groups]


def changing_buffers(run):
    run.model.register_buffer("mean", torch.tensor(0))
    run.model.register_buffer("queue", torch.zeros(0))
    run.model.register_buffer("first", None)
    with run.training():
        for _ in run.steps(9):
            loss = run.loss().detach()
            run.model.mean = 0.5 * run.model.mean + loss
            run.model.queue = torch.cat([run.model.queue, loss[None]])
            run.model.first = loss if run.model.first is None else run.model.first


def unlisted_objects(run, is_late=False):
    temperature, norm = torch.ones((), requires_grad=True), nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD([*run.model.parameters(), temperature, *norm.parameters()], lr=0.01, momentum=0.9)

    def make():
        return schedulers.CosineAnnealingLR(optimizer, 9), torch.amp.GradScaler("cpu", growth_interval=2)

    made = None if is_late else make()
    with run.training(optimizer=optimizer):
        schedule, scaler = made or make()
        for _ in run.steps(9):
            scaler.scale(run.loss() * temperature + norm(torch.randn(4, 2)).exp().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            schedule.step()
    return temperature.item(), norm.running_mean.tolist(), scaler.get_scale(), schedule.last_epoch


def between_loops(run, how):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1)
    group, schedule = lambda: optimizer.param_groups[0], schedulers.ExponentialLR(optimizer, 0.5)
    with run.training(optimizer=optimizer, schedule=schedule) as training:
        for total in (2, 4, 6, 9):
            for _ in run.steps(total):
                run.update(optimizer)
                if how == "set":
                    schedule.step()
            if how == "set":
                group()["lr"] = 0.01 * total
            elif how == "multiply":
                group()["lr"] *= 0.7
            else:
                schedule.step()
            if how == "step and save":
                training.save()
    return group()["lr"]


def changing_weights_between_loops(run, saves=False):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1, momentum=0.5)
    average, epochs = torch.optim.swa_utils.AveragedModel(run.model), Box([])
    with run.training(optimizer=optimizer, average=average, epochs=epochs) as training:
        nn.init.constant_(run.model[0].bias, 0.5)
        for total in (2, 4, 6, 9):
            for _ in run.steps(total):
                run.update(optimizer)
            average.update_parameters(run.model)
            run.model[0].weight.data.mul_(0.9)
            optimizer.state.clear()
            if saves:
                training.save()
            epochs.state.append(total)
    return [each.tolist() for each in average.state_dict().values()], epochs.state


def scripted(run):
    run.model = torch.jit.script(run.model)
    run.loss = lambda: run.model(torch.randn(5, 3)).square().mean()
    optimizer = torch.optim.Adam(run.model.parameters())
    with run.training(optimizer=optimizer):
        for _ in run.steps(9):
            run.update(optimizer)


def lazy(run):
    run.model = nn.Sequential(nn.LazyLinear(1))
    optimizer = torch.optim.Adam(run.model.parameters())
    with run.training(optimizer=optimizer):
        for _ in run.steps(9):
            run.update(optimizer)


def inner_optimizers(run):
    with run.training():
        for _ in run.steps(9):
            inner = torch.optim.Adam(run.model.parameters())
            run.update(inner)
            run.update(inner)


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        (on_bf16, {}),
        (on_bf16, {"is_wrapped": True}),
        (on_bf16, {"kind": torch.optim.NAdam}),
        (channels_last, {}),
        *((unfreezing, {"where": where}) for where in ("between", "if missing", "at a step", "by a flag")),
        (changing_buffers, {}),
        (unlisted_objects, {}),
        (unlisted_objects, {"is_late": True}),
        *((between_loops, {"how": how}) for how in ("set", "multiply", "step", "step and save")),
        (changing_weights_between_loops, {}),
        (changing_weights_between_loops, {"saves": True}),
        (scripted, {}),
        (lazy, {}),
        (inner_optimizers, {}),
    ],
    ids=lambda each: getattr(each, "__name__", None) or " ".join(map(str, each.values())),
)
def test_a_script_that_is_started_three_times_ends_with_the_same_bits(tmp_path, capsys, script, arguments):
    undisturbed = outcome(start(script, **arguments))

    for fault in (5, 6):
        start(script, tmp_path, fault, **arguments)

    assert outcome(start(script, tmp_path, **arguments)) == undisturbed
    assert "changed" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("script", "arguments"),
    [(between_loops, {"how": "step and save"}), (changing_weights_between_loops, {"saves": True})],
)
def test_a_save_on_the_way_back_to_the_loop_saves_what_was_restored(tmp_path, monkeypatch, script, arguments):
    def save_and_fail(training, save=Training.save):
        save(training)
        raise Fault

    undisturbed = outcome(start(script, **arguments))
    start(script, tmp_path, 7, **arguments)
    with monkeypatch.context() as patch:
        patch.setattr(Training, "save", save_and_fail)
        start(script, tmp_path, 8, **arguments)

    assert outcome(start(script, tmp_path, **arguments)) == undisturbed


SCHEDULES = {
    "cosine": lambda optimizer, length: schedulers.CosineAnnealingLR(optimizer, length),
    "steps": lambda optimizer, length: schedulers.MultiStepLR(optimizer, [length // 5, length]),
    "one cycle": lambda optimizer, length: schedulers.OneCycleLR(optimizer, optimizer.defaults["lr"], length),
    "closure": lambda optimizer, length: schedulers.LambdaLR(optimizer, lambda step: 1 - step / length),
    "partial": lambda optimizer, length: schedulers.LambdaLR(
        optimizer, functools.partial(lambda step, length: 1 - step / length, length=length)
    ),
    "warm-up": lambda optimizer, length: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer, 0.1, 1, 2), schedulers.CosineAnnealingLR(optimizer, length)], [2]
    ),
    "chained": lambda optimizer, length: schedulers.ChainedScheduler(
        [schedulers.ExponentialLR(optimizer, 0.9), schedulers.PolynomialLR(optimizer, length)]
    ),
}


def tuned(run, kind="cosine", length=10, is_in_state=True, **settings):
    optimizer = torch.optim.AdamW(run.model.parameters(), **{"lr": 0.01, "weight_decay": 0.0, **settings})
    schedule = SCHEDULES[kind](optimizer, length)
    with run.training(optimizer=optimizer, **({"schedule": schedule} if is_in_state else {})):
        for _ in run.steps(9):
            run.update(optimizer)
            schedule.step()
    return hyperparameters.plain_values("", optimizer.param_groups[0]), schedule.get_last_lr()


@pytest.mark.parametrize(
    ("both", "change", "expected"),
    [
        *(pytest.param({"kind": kind}, {"length": 20}, "from", marks=pytest.mark.slow) for kind in SCHEDULES),
        ({"kind": "warm-up"}, {"lr": 1e-5}, "lr of optimizer.param_groups[0] from 0.01 to 1e-05"),
        ({}, {"lr": 1e-5, "weight_decay": 0.1, "length": 20}, "T_max of schedule from 10 to 20"),
        ({}, {"betas": (0.5, 0.9)}, "betas of optimizer.param_groups[0] from (0.9, 0.999) to (0.5, 0.9)"),
        ({}, {"kind": "steps"}, "class of schedule from 'CosineAnnealingLR' to 'MultiStepLR'"),
        ({"is_in_state": False}, {"length": 20}, "T_max of the CosineAnnealingLR from 10 to 20"),
    ],
    ids=str,
)
def test_a_changed_hyperparameter_continues_as_if_it_had_been_set_from_the_start(
    tmp_path, capsys, both, change, expected
):
    always = start(tuned, **both, **change)
    start(tuned, tmp_path, 4, **both)

    second, third = start(tuned, tmp_path, 6, **both, **change), start(tuned, tmp_path, **both, **change)

    assert second.rates | third.rates == {step: always.rates[step] for step in range(4, 9)}
    assert third.result == always.result
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "The script changed" in line]
    assert expected in warning


def without_scheduler(run, rate, how):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=torch.tensor(rate) if how == "tensor" else rate)
    with run.training(optimizer=optimizer):
        for step in run.steps(9):
            if how == "from the step":
                optimizer.param_groups[0]["lr"] = rate / (1 + step)
            elif how == "from itself":
                optimizer.param_groups[0]["lr"] *= 0.5
            run.update(optimizer)


@pytest.mark.parametrize(("how", "rate"), [("from the step", 0.05), ("tensor", 0.25), ("constant", 0.25)])
def test_a_changed_rate_takes_effect_without_a_scheduler(tmp_path, how, rate):
    start(without_scheduler, tmp_path, 4, rate=0.125, how=how)
    assert start(without_scheduler, tmp_path, rate=0.25, how=how).rates[4] == rate


def test_the_changed_rate_of_a_group_that_is_added_later_takes_effect(tmp_path):
    start(unfreezing, tmp_path, 5, where="if missing")
    assert start(unfreezing, tmp_path, where="if missing", rate=0.5).result == [0.01, 0.5]


@pytest.mark.parametrize(
    ("script", "before", "change", "named"),
    [
        (without_scheduler, {"rate": 0.1, "how": "from itself"}, {"rate": 0.2}, r"lr of .* from 0.1 to 0.2"),
        (tuned, {}, {"amsgrad": True}, "amsgrad of"),
        (tuned, {"kind": "one cycle"}, {"length": 2}, "total_steps of schedule from 10 to 2"),
    ],
)
def test_a_change_that_cannot_be_applied_stops_the_run_before_any_update(tmp_path, script, before, change, named):
    start(script, tmp_path, 4, **before)
    with pytest.raises(StateError, match=named):
        script(run := ScriptRun(tmp_path), **before | change)
    assert not run.rates
    assert outcome(start(script, tmp_path, **before)) == outcome(start(script, **before))


def test_an_averages_decay_takes_effect_and_what_only_differs_between_starts_is_restored(tmp_path):
    class Average:
        def __init__(self, decay, seed):
            self.decay, self.seed = decay, seed

        def state_dict(self):
            return vars(self)

        def load_state_dict(self, state):
            vars(self).update(state)

    for average in (Average(0.9, seed=1), Average(0.99, seed=2)):
        with Training({"average": average}, path=tmp_path) as training:
            training.save()
    assert vars(average) == {"decay": 0.99, "seed": 1}


def test_a_checkpoint_without_its_scripts_values_keeps_its_own_and_warns(tmp_path, capsys):
    shutil.copytree(VERSION_1, tmp_path, dirs_exist_ok=True)
    model = nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.9)
    with Training({"model": model, "optimizer": optimizer, "seen": Box()}, path=tmp_path):
        assert optimizer.param_groups[0]["momentum"] == 0.5
    assert "momentum of optimizer.param_groups[0] from 0.9 to 0.5" in capsys.readouterr().err


class Forgetful(Wrapper):
    def state_dict(self):
        return {}


@pytest.mark.parametrize(
    "others",
    [
        lambda optimizer: {},
        lambda optimizer: {"schedule": schedulers.StepLR(optimizer, 1)},
        lambda optimizer: {"trainer": Forgetful(optimizer=optimizer)},
    ],
)
def test_an_optimizer_that_is_not_saved_is_refused_in_the_first_step(tmp_path, others):
    run = ScriptRun(tmp_path)
    optimizer = torch.optim.Adam(run.model.parameters())
    with pytest.raises(StateError, match="not in `state` has stepped: Adam"), run.training(**others(optimizer)):
        for _ in run.steps(9):
            run.update(optimizer)
    assert list(run.rates) == [0]
    assert not list(tmp_path.glob("epoch-*"))


def test_an_optimizer_whose_step_no_hook_sees_is_refused_by_its_new_state(tmp_path):
    run = ScriptRun(tmp_path)
    optimizer = WithMasterWeights(run.model.parameters())
    optimizer.step = functools.partial(WithMasterWeights.step.__wrapped__, optimizer)
    with pytest.raises(StateError, match="has stepped: WithMasterWeights"), run.training():
        for _ in run.steps(1):
            run.update(optimizer)


def test_a_changed_dtype_takes_effect_for_the_moments_too(tmp_path, capsys):
    start(tuned, tmp_path, 4)
    (run := ScriptRun(tmp_path)).model.bfloat16()
    tuned(run)
    assert (list(run.rates), run.model[0].weight.dtype) == ([4, 5, 6, 7, 8], torch.bfloat16)
    assert "dtype from torch.float32 to torch.bfloat16" in capsys.readouterr().err


def test_an_optimizer_with_a_copy_of_the_weights_that_it_does_not_save_is_refused_in_the_first_step(tmp_path):
    model = nn.Linear(2, 2, bias=False)

    class Masters(Box):
        def __init__(self, saves):
            self.weight = model.weight.detach().clone()
            self.state = {"weight": self.weight} if saves else {"lr": 1}

        def step(self):
            model.weight.data.copy_(self.weight.add_(1))

    def train(optimizer, steps):
        with Training({"model": model, "optimizer": optimizer}, path=tmp_path) as training:
            for _ in training.batches(steps):
                optimizer.step()

    with pytest.raises(StateError, match="updates a copy of the weights"):
        train(Masters(saves=False), 1)
    train(Masters(saves=True), 2)


def of_library(module, name, base=Box):
    return type(name, (base,), {"__module__": module})


def with_empty_weights():
    model = nn.Linear(2, 2, bias=False)
    model.weight.data = torch.empty(0)
    return model


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (of_library("deepspeed.runtime.base_optimizer", "ZeROOptimizer"), "can't load what its own state_dict"),
        (
            of_library("megatron.core.optimizer", "DistributedOptimizer", of_library("megatron.", "MegatronOptimizer")),
            "neither the fp32 weights nor the moments",
        ),
        (with_empty_weights, "are empty"),
    ],
)
def test_an_object_whose_state_dict_is_not_its_state_is_refused_on_entry(tmp_path, make, why):
    with pytest.raises(StateError, match=why), Training({"it": make()}, path=tmp_path):
        pass


def test_a_deepspeed_engine_is_refused_unless_its_optimizer_is_behind_an_object_of_state(tmp_path, monkeypatch):
    kind = of_library("deepspeed.runtime.engine", "DeepSpeedEngine", nn.Linear)
    monkeypatch.setitem(sys.modules, kind.__module__, types.SimpleNamespace(DeepSpeedEngine=kind))
    engine = kind(2, 2)
    engine.optimizer, engine.lr_scheduler = of_library("deepspeed.runtime", "DeepSpeedOptimizer")(), None

    with pytest.raises(StateError, match="DeepSpeed engine"), Training({"model": engine}, path=tmp_path):
        pass
    with Training({"model": engine, "optimizer": Wrapper(inner=engine.optimizer)}, path=tmp_path):
        pass


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda state: state["model"].append(nn.Linear(1, 1)), "gained or lost the parameter '4.bias'"),
        (lambda state: state.update(result=Box()), "added, removed or replaced"),
        (lambda state: state["optimizer"].add_param_group({"params": nn.Parameter(torch.ones(1))}), "no module"),
        (lambda state: state["optimizer"].param_groups[0]["params"].pop(), "groups of optimizer have changed"),
    ],
)
def test_what_could_not_be_restored_is_not_saved(tmp_path, change, why):
    model = ScriptRun().model
    state = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
    with pytest.raises(StateError, match=why), Training(state, path=tmp_path) as training:
        change(state)
        training.save()
    assert not list(tmp_path.glob("epoch-*"))


def test_a_save_holds_few_copies_from_a_gpu_at_once(tmp_path, monkeypatch):
    copies, alive = [], []

    def copy_to_host(tensor):
        alive.append(sum(each() is not None for each in copies))
        copies.append(weakref.ref(made := tensor.clone()))
        return made

    weights = [torch.full((100,), float(number)) for number in range(10)]
    with monkeypatch.context() as patch, Training({"box": Box(weights)}, path=tmp_path) as training:
        patch.setattr(dcp_io, "_BATCH_BYTES", 800)
        patch.setattr(torch.Tensor, "cpu", copy_to_host)
        training.save()
    assert len(alive) >= 10
    assert max(alive) == 1
    with Training({"box": (box := Box())}, path=tmp_path):
        torch.testing.assert_close(box.state, weights, rtol=0, atol=0)


@pytest.mark.parametrize("checksum", [dedup.checksum_on_host, dedup.checksum_on_device])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("rows", [3, 256])
def test_a_checksum_detects_a_changed_number_a_flipped_sign_and_swapped_rows(checksum, dtype, rows):
    tensor = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0)).to(dtype)
    nudged = tensor.clone()
    nudged[1, 1] = torch.nextafter(nudged[1, 1], nudged[1, 1] + 1)
    sums = [int(checksum([each, torch.ones(()), torch.ones(0)])) for each in (tensor, nudged, -tensor, tensor.flip(0))]
    assert len(set(sums)) == 4
    assert int(checksum([tensor.t().contiguous().t(), torch.ones(()), torch.ones(0)])) == sums[0]
