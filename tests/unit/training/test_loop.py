"""`Training` in one process, with no process group."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.waiting import PATIENCE
from trainer_sidecar import Training
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE


def saved_steps(path):
    return [int(child.name.split("-")[3]) for child in sorted(path.glob("epoch-*"))]


@pytest.fixture
def earlier_handler():
    """A handler and a wakeup descriptor, as the supervisor sets them before the script starts."""
    calls = []
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    reader.settimeout(PATIENCE)
    previous = {
        number: signal.signal(number, lambda number, _: calls.append(number))
        for number in (signal.SIGTERM, signal.SIGUSR2)
    }
    previous_wakeup = signal.set_wakeup_fd(writer.fileno())
    with reader, writer:
        yield calls, reader
        signal.set_wakeup_fd(previous_wakeup)
    for number, handler in previous.items():
        signal.signal(number, handler)


def test_a_stop_saves_exits_and_gives_the_signal_back(tmp_path, earlier_handler):
    calls, wakeups = earlier_handler
    threads = set(threading.enumerate())
    with pytest.raises(SystemExit) as stop, Training({}, path=tmp_path) as training:
        for step in training.batches(100):
            if step == 2:
                os.kill(os.getpid(), signal.SIGTERM)
    assert (stop.value.code, saved_steps(tmp_path), calls) == (STOPPED_EXIT_CODE, [3], [])
    assert set(threading.enumerate()) <= threads
    os.kill(os.getpid(), signal.SIGTERM)
    assert (calls, wakeups.recv(9)) == ([signal.SIGTERM], bytes([signal.SIGTERM]))


def test_other_signals_still_reach_the_earlier_wakeup_descriptor(earlier_handler):
    _, wakeups = earlier_handler
    with Training({}):
        os.kill(os.getpid(), signal.SIGUSR2)
        assert wakeups.recv(9) == bytes([signal.SIGUSR2])


def test_a_signal_after_the_last_step_goes_to_the_earlier_handler(earlier_handler):
    calls, _ = earlier_handler
    with Training({}) as training:
        list(training.batches(2))
        os.kill(os.getpid(), signal.SIGTERM)
        assert not calls
    assert calls == [signal.SIGTERM]


def test_a_failed_entry_gives_the_signal_back(tmp_path):
    (tmp_path / "file").touch()
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(OSError, match="Not a directory"), Training({}, path=tmp_path / "file"):
        pass
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_restart_after_the_loop_does_no_step_and_no_save(tmp_path):
    for expected in ([0, 1, 2], []):
        with Training({}, path=tmp_path) as training:
            assert list(training.batches(3)) == expected
        assert (training.step, saved_steps(tmp_path)) == (3, [3])


def test_an_error_in_a_step_saves_nothing(tmp_path):
    with pytest.raises(ZeroDivisionError), Training({}, path=tmp_path) as training:
        for step in training.batches(5):
            training.save()
            _ = 1 / (2 - step)
    assert saved_steps(tmp_path) == [1, 2]


@pytest.mark.parametrize(("updates_first", "rest"), [(True, "cd"), (False, "bcd")])
def test_a_step_that_is_left_by_break_counts_if_it_made_its_update(tmp_path, updates_first, rest):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with Training({"optimizer": optimizer}, "abcd", path=tmp_path) as training:
        for batch in training.batches(4):
            if batch == "a" or updates_first:
                optimizer.step()
            if batch == "b":
                break
        assert (training.step, saved_steps(tmp_path)) == (4 - len(rest), [])
        training.save()
        assert saved_steps(tmp_path) == [training.step]
        assert "".join(training.batches(4)) == rest


def in_phases(path, stop_in=None):
    drawn = {}
    with Training({}, path=path) as training:
        for steps in (3, 6):
            torch.rand(1)  # as an evaluation between the phases would
            for step in training.batches(steps):
                drawn[step] = torch.rand(1).item()
                if step == stop_in:
                    os.kill(os.getpid(), signal.SIGTERM)
    return drawn


@pytest.mark.parametrize("stop_in", [0, 2, 3])
def test_several_loops_resume_with_the_same_random_numbers(tmp_path, stop_in):
    torch.manual_seed(0)
    expected = in_phases(None)
    torch.manual_seed(0)
    with pytest.raises(SystemExit):
        in_phases(tmp_path, stop_in)
    assert in_phases(tmp_path) == {step: number for step, number in expected.items() if step > stop_in}


def test_a_save_between_loops_resumes_with_the_same_random_numbers(tmp_path):
    def draw_in_the_second_loop():
        with Training({}, path=tmp_path) as training:
            list(training.batches(2))
            torch.rand(1)
            training.save()
            torch.rand(1)
            next(training.batches(3))
            return torch.rand(1).item()

    assert draw_in_the_second_loop() == draw_in_the_second_loop() == draw_in_the_second_loop()


def test_a_tiny_interval_saves_every_step(tmp_path):
    with Training({}, path=tmp_path, interval=1e-9, keep=9) as training:
        list(training.batches(4))
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def test_no_path_is_said_once_and_a_missing_supervisor_stops_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("RTJ_SUPERVISOR_SOCKET", str(tmp_path / "nobody"))
    with Training({}) as training:
        for _ in training.batches(3):
            training.save()
    log = capsys.readouterr().err
    assert (log.count("No checkpoint path"), log.count("cannot reach its supervisor")) == (1, 1)


def test_it_trains_off_the_main_thread_and_says_what_is_missing(tmp_path, capsys):
    def train():
        with Training({}, path=tmp_path) as training:
            return list(training.batches(2))

    with ThreadPoolExecutor() as pool:
        assert pool.submit(train).result() == [0, 1]
    assert "not on the main thread" in capsys.readouterr().err


def test_ranks_that_never_form_a_group_do_not_share_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"), Training({}, path=tmp_path) as training:
        training.batches(1)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("misuse", "why"),
    [
        (lambda: Training(torch.nn.Linear(1, 1)), "state must be a dict"),
        (lambda: Training({"model": {}}), r"state\['model'\] is a dict"),
        (lambda: Training({}, data=3), "data must be"),
        (lambda: Training({}).batches(1), "with statement"),
        (lambda: Training({}).batches(1e4), "whole number"),
    ],
)
def test_misuse_is_named(misuse, why):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=why):
        misuse()
