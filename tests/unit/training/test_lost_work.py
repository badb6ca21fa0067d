"""Last saves, shared paths, several trainings and non-finite weights, in one process."""

import contextlib
import errno
import math
import os
import shutil
import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset

from tests.unit.training.test_loop import saved_steps
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.checkpoint import NonFiniteError, RestoreError, SaveError, manifest, newest_checkpoint
from trainer_sidecar.errors import PathInUseError
from trainer_sidecar.training import checkpointer, path_ownership, session
from trainer_sidecar.training.state import finite


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Makes this look like a new process, of a job if one is named."""

    def start(job=None, uid="1", attempt=1, command="train.py", stage=None):
        path_ownership._trainings.clear()
        monkeypatch.setattr(sys, "argv", command.split())
        values = {"RTJ_JOB": job, "RTJ_JOB_UID": job and f"{job}-{uid}", "RTJ_ATTEMPT": attempt, "RTJ_STAGE": stage}
        for name, value in {**values, "TORCHELASTIC_RUN_ID": stage, "RTJ_CHECKPOINT_PATH": tmp_path}.items():
            monkeypatch.setenv(name, str(value)) if value else monkeypatch.delenv(name, raising=False)

    start()
    return start


@pytest.fixture
def clock(monkeypatch):
    """Pauses between retries pass at once."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(session, "time", clock)
    return clock


class Crash(Exception):
    pass


def crash():
    wait_for(lambda: all(each.name != "rtj-save" for each in threading.enumerate()), "the save that is under way")
    raise Crash


def train(steps, at=None, break_at=None, model=None, **options):
    """`at` has what to call after some steps, counted from 1. Returns the steps that it did."""
    model = model or nn.Linear(64, 64)
    optimizer, done = torch.optim.SGD(model.parameters(), 0.01), []
    with Training({"model": model, "optimizer": optimizer}, **{"interval": "1h", **options}) as training:
        for step in training.batches(steps):
            model(torch.ones(64)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            done.append(step + 1)
            (at or {}).get(step + 1, lambda: None)()
            if step + 1 == break_at:
                break
    return done


def crash_after(step, steps=9, **options):
    with pytest.raises(Crash):
        train(steps, {step + 1: crash}, interval=1e-9, **options)


def fail_writes(monkeypatch, while_, number=errno.EIO):
    create = manifest.create_file

    def failing(storage, name, records):
        if name.endswith(".distcp") and while_():
            raise OSError(number, os.strerror(number))
        return create(storage, name, records)

    monkeypatch.setattr(manifest, "create_file", failing)


# The last save.


@pytest.mark.parametrize("break_at", [None, 3])
def test_the_last_save_outlasts_an_outage_of_a_minute(start, tmp_path, monkeypatch, clock, break_at):
    fail_writes(monkeypatch, lambda: clock.now < 60)
    train(5, break_at=break_at)
    assert saved_steps(tmp_path) == [break_at or 5]


@pytest.mark.parametrize("leaving", [{}, {"break_at": 3}, {"at": {3: sys.exit}}], ids=["end", "break", "exit"])
def test_a_run_whose_last_save_cannot_be_made_does_not_succeed(start, monkeypatch, clock, leaving):
    fail_writes(monkeypatch, lambda: True, errno.ENOSPC)
    with pytest.raises(SaveError, match=r"could not be saved.*No space left"):
        train(5, **leaving)


def test_the_save_of_a_stop_is_retried_too(start, tmp_path, monkeypatch, clock):
    fail_writes(monkeypatch, lambda: clock.now < 20)
    with pytest.raises(SystemExit):
        train(5, {2: lambda: signal.raise_signal(signal.SIGTERM)})
    assert saved_steps(tmp_path) == [2]


def test_retries_end_at_the_deadline_and_soon_where_no_volume_is_to_blame():
    assert checkpointer.pause_before_retry(9, 30, None, True)
    assert checkpointer.pause_before_retry(9, 30, 2.0, True) is None
    assert checkpointer.pause_before_retry(3, 1, None, False) is None


@pytest.mark.parametrize(
    ("running", "last", "left", "cancels"),
    [
        (31.6, 40, 30, False),
        (31.6, None, 30, False),
        (31.6, 40, None, False),
        (12, None, 30, False),
        (31.6, 40, 600, True),
        (1, 2, 30, True),
    ],
)
def test_a_stop_cancels_a_save_only_for_one_that_can_finish(running, last, left, cancels):
    assert checkpointer.should_cancel_older_save(running, last, left) == cancels


def test_a_restart_after_a_break_trains_no_further_and_a_new_run_decides_again(start, tmp_path):
    start("a/job")
    crash_after(2, keep=1)
    start("a/job", attempt=2)
    assert train(9, break_at=4, keep=1) == [3, 4]
    start("a/job", attempt=3)
    assert train(9, break_at=4, keep=1) == []
    start("a/job", uid="2")
    with Training({"model": (model := nn.Linear(64, 64)), "optimizer": torch.optim.SGD(model.parameters(), 0.01)}):
        assert newest_checkpoint(tmp_path).name.endswith("4")
    start("a/job", uid="3")
    assert train(9, break_at=6, keep=1) == [3, 4, 5, 6]


# A full volume.


def limit_volume(monkeypatch, path, checkpoints, is_quota):
    """Room for so many of the checkpoints that are there. Free space doesn't show a quota."""

    def used(folder=path):
        return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())

    room, create = checkpoints * used(newest_checkpoint(path)), manifest.create_file

    @contextlib.contextmanager
    def limited(storage, name, records):
        with create(storage, name, records) as writer:
            yield writer
        if used() > room:
            raise OSError(errno.EDQUOT if is_quota else errno.ENOSPC, "Full")

    monkeypatch.setattr(manifest, "create_file", limited)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 40 if is_quota else room - used()))


@pytest.mark.parametrize("is_quota", [False, True])
@pytest.mark.parametrize(("room", "kept"), [(2.5, 2), (3.5, 3)])
def test_room_is_made_before_a_save(start, tmp_path, monkeypatch, clock, room, kept, is_quota):
    train(1, path=tmp_path)
    limit_volume(monkeypatch, tmp_path, room, is_quota)
    for steps in range(2, 6):
        train(steps, path=tmp_path)
    assert saved_steps(tmp_path) == [3, 4, 5][-kept:]


@pytest.mark.parametrize("is_quota", [False, True])
def test_the_last_good_checkpoint_never_makes_room(start, tmp_path, monkeypatch, clock, is_quota):
    train(1, path=tmp_path)
    limit_volume(monkeypatch, tmp_path, 1.5, is_quota)
    with pytest.raises(SaveError):
        train(2, path=tmp_path)
    assert saved_steps(tmp_path) == [1]


def test_a_partial_save_does_not_block_the_next(start, tmp_path, monkeypatch, capsys):
    for steps in range(1, 5):
        train(steps, path=tmp_path, keep=4)
    (newest_checkpoint(tmp_path) / "manifest.json").unlink()  # as after a kill
    limit_volume(monkeypatch, tmp_path, 4.5, is_quota=True)
    assert train(5, path=tmp_path) == [4, 5]
    assert saved_steps(tmp_path) == [2, 3, 5] and "Could not save" not in capsys.readouterr().err


# Whose checkpoints.


def test_checkpoints_that_were_copied_in_are_never_pruned(start, tmp_path):
    train(7, path=tmp_path / "other")
    train(1, path=tmp_path / "run")
    for name in ("epoch-000000-step-000000007", "epoch-000005-step-000000007"):
        shutil.copytree(newest_checkpoint(tmp_path / "other"), tmp_path / "run" / name)
    assert train(10, path=tmp_path / "run", keep=1, interval=1e-9) == [8, 9, 10]
    assert saved_steps(tmp_path / "run") == [7, 7, 10]


def test_checkpoints_from_before_rtj_listed_its_own_are_pruned(start, tmp_path):
    train(3, path=tmp_path, interval=1e-9)
    shutil.rmtree(tmp_path / "epochs/written")
    train(4, path=tmp_path, keep=2)
    assert saved_steps(tmp_path) == [3, 4]


def test_checkpoints_that_are_gone_stop_the_run_until_the_user_starts_over(start, tmp_path):
    train(2, path=tmp_path)
    shutil.rmtree(newest_checkpoint(tmp_path))
    with pytest.raises(RestoreError, match="all of them are gone"):
        train(2, path=tmp_path)
    shutil.rmtree(tmp_path / "epochs")
    assert train(2, path=tmp_path) == [1, 2]


@pytest.mark.parametrize(("copy", "has_own_path"), [("b/first", False), ("a/copy", True)])
def test_a_job_that_is_between_two_starts_keeps_its_path(start, tmp_path, copy, has_own_path):
    options = {"path": f"{tmp_path}/"} if has_own_path else {}
    start("a/first")
    crash_after(2, **options)
    start(copy)
    with pytest.raises(PathInUseError, match="belongs to the job a/first"):
        train(9, **options)
    start("a/first", uid="2")
    assert train(4, **options) == [3, 4]


def test_another_job_may_train_on_from_a_finished_one_but_not_pass_its_weights_off(start, tmp_path):
    start("a/first")
    train(3, interval=1e-9)
    start("b/second")
    with pytest.raises(PathInUseError, match="without training a step"):
        train(3)
    start("a/first", attempt=2)
    assert train(3) == []
    start("b/second", uid="2")
    assert train(6, keep=1, interval=1e-9) == [4, 5, 6]
    assert saved_steps(tmp_path) == [1, 2, 3, 6]
    start("a/first", attempt=3)
    with pytest.raises(PathInUseError, match="taken over by the job b/second"):
        train(3)


def test_a_copy_of_an_unfinished_jobs_folder_is_free(start, tmp_path):
    start("a/first")
    crash_after(2, path=tmp_path / "first")
    start("b/second")
    assert train(3, path=shutil.copytree(tmp_path / "first", tmp_path / "second")) == [3]


# Several trainings.


@pytest.mark.parametrize(("job", "has_own_path"), [(None, False), ("a/job", False), ("a/job", True)])
def test_folds_each_train_and_resume_by_themselves(start, tmp_path, job, has_own_path):
    options = {"path": f"{tmp_path}/"} if has_own_path else {}
    start(job)
    assert train(3, **options) == [1, 2, 3]
    crash_after(1, **options)
    start(job, attempt=2)
    assert [train(3, **options) for _ in range(3)] == [[], [2, 3], [1, 2, 3]]
    assert [saved_steps(tmp_path / name)[-1] for name in ("", "training-2", "training-3")] == [3, 3, 3]


@pytest.mark.parametrize("differs_by", ["seed", "rate", "indices"])
def test_a_script_that_skips_its_finished_folds_resumes_the_right_one(start, differs_by):
    def fold(number, crashes=False):
        seed, rate, indices = (number if differs_by == each else 0 for each in ("seed", "rate", "indices"))
        torch.manual_seed(seed)
        model, data = nn.Linear(2, 2), DataLoader(Subset(range(99), range(indices, indices + 9)))
        state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 1 + rate)}
        with Training(state, data, interval=1e-9) as training:
            return len([crashes and training.step == 1 and crash() for _ in training.batches(3)])

    start("a/job")
    assert [fold(0), fold(1)] == [3, 3]
    with pytest.raises(Crash):
        fold(2, crashes=True)
    start("a/job", attempt=2)
    assert [fold(2), fold(3)] == [2, 3]
    start("a/job", attempt=3)
    assert [fold(number) for number in range(5)] == [0, 0, 0, 0, 3]


@pytest.mark.parametrize(
    ("job", "first", "second"),
    [
        (None, {"command": "pretrain.py"}, {"command": "finetune.py"}),
        ("a/job", {"command": "pretrain.py"}, {"command": "finetune.py"}),
        ("a/job", {"command": "train.py --seed 1"}, {"command": "train.py --seed 2"}),
        ("a/job", {"stage": 2}, {"stage": 3}),
    ],
)
@pytest.mark.parametrize("runs_the_first_again", [False, True])
def test_stages_each_train_and_resume_by_themselves(start, tmp_path, job, first, second, runs_the_first_again):
    start(job, **first)
    train(5)
    start(job, **second)
    crash_after(1, steps=3)
    if runs_the_first_again:
        start(job, attempt=2, **first)
        assert train(5) == []
    start(job, attempt=2, **second)
    assert train(3) == [2, 3]
    assert saved_steps(tmp_path) == [5]


@pytest.mark.parametrize("job", [None, "a/job"])
def test_a_script_that_was_renamed_or_got_other_arguments_resumes(start, job):
    start(job, stage=1)
    crash_after(2)
    start(job, uid="2", command="new.py --steps 4", stage=2)
    assert train(4) == [3, 4]
    start(job, uid="3", command="new.py --steps 5", stage=2)
    assert train(5) == [5]


def test_after_an_exception_the_same_objects_resume_and_others_begin(start):
    model = nn.Linear(64, 64)
    for expected in (0, 1):
        with pytest.raises(Crash), Training({"model": model}, interval=1e-9) as training:
            assert training.step == expected
            for step in training.batches(9):
                step == expected + 1 and crash()

    assert train(2) == [1, 2]


# Non-finite weights.


def set_a_weight(model, value):
    return lambda: model.weight.data[3, :1].fill_(value)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("ending", [{"interval": 1e-9}, {}, {"break_at": 5}], ids=["periodic", "end", "break"])
def test_non_finite_weights_are_never_saved(start, tmp_path, value, ending):
    train(2, path=tmp_path, keep=1)
    model = nn.Linear(64, 64)
    with pytest.raises(NonFiniteError, match=f"after step [456].*model.weight holds {value}".replace("nan", "NaN")):
        train(6, {4: set_a_weight(model, value)}, model=model, path=tmp_path, keep=1, **ending)
    assert saved_steps(tmp_path) in ([2], [3])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.complex64])
def test_they_are_found_between_saves_and_without_a_path(monkeypatch, dtype):
    monkeypatch.setattr(finite, "_SAMPLING_SHARE", math.inf)
    model = nn.Linear(64, 64, bias=False, dtype=dtype)
    wrapper = SimpleNamespace(model=model, state_dict=dict, load_state_dict=lambda _: None)
    with pytest.raises(NonFiniteError, match="after step 4"), Training({"all": wrapper}) as training:
        for step in training.batches(99):
            step == 3 and set_a_weight(model, math.nan)()
    assert training.step == 4


def test_they_are_found_however_deep_an_object_holds_its_model(start, tmp_path):
    model = nn.Linear(64, 64)
    learner = SimpleNamespace(nets={"actor": model})
    agent = SimpleNamespace(learner=learner, state_dict=model.state_dict, load_state_dict=model.load_state_dict)
    with pytest.raises(NonFiniteError, match="weight holds NaN"), Training({"agent": agent}, path=tmp_path) as training:
        for step in training.batches(4):
            step == 3 and set_a_weight(model, math.nan)()
    assert 4 not in saved_steps(tmp_path)


def test_masks_and_skipped_steps_are_normal(start, tmp_path, monkeypatch):
    monkeypatch.setattr(finite, "_SAMPLING_SHARE", math.inf)
    for steps in (3, 6):
        model = nn.Linear(2, 2)
        model.register_buffer("mask", torch.zeros(2))
        model.prior, model.late = nn.Parameter(torch.tensor([0, -math.inf])), nn.Parameter(torch.zeros(2))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        with Training({"m": model, "o": optimizer, "s": scaler}, path=tmp_path, interval=1e-9) as training:
            for step in training.batches(steps):
                model.mask[0] = model.late.data[0] = -math.inf
                scaler.scale(model(torch.full([2], math.inf if step % 2 else 1.0)).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert saved_steps(tmp_path) == [4, 5, 6]
