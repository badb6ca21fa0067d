"""Which threads could end the main thread's wait, on real threads that run small scripts."""

import importlib.util
import socket
import sys
import textwrap
import threading
from types import SimpleNamespace

import pytest

from tests.waiting import wait_for
from trainer_sidecar.telemetry import threads
from trainer_sidecar.telemetry.sampler import TcpByteCounter

PRELUDE = """
import contextlib, queue, threading
lock, other_lock, items, end = threading.Lock(), threading.Lock(), queue.Queue(), threading.Event()
def pause():
    end.wait()
"""
WITH_LOCK = "def main():\n    with lock:\n        pass\n"
GET = "def main():\n    items.get()\n"
TICKS = "def other():\n    pause()\n"


@pytest.fixture
def observe(tmp_path):
    """Run `other` until it pauses and then `main` until it blocks, and return what the sampler would read."""
    started, modules = [], []

    def load(name, source):
        (path := tmp_path / f"{len(modules)}.py").write_text(PRELUDE + textwrap.dedent(source))
        modules.append(
            module := importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(name, path))
        )
        spec.loader.exec_module(module)
        return module

    def start(target, is_there):
        started.append(thread := threading.Thread(target=target, daemon=True))
        thread.start()
        wait_for(lambda: any(map(is_there, threads.read_stacks(thread.ident, with_others=False)[0].frames)))
        return thread

    def observe(source, library=None):
        script = load("script", source)
        other = start((load(library, TICKS) if library else script).other, lambda frame: frame.function == "wait")
        script.lock.acquire(blocking=False)
        waiter = start(script.main, lambda frame: frame.source.startswith(("with lock", "lock.acq", "waiter.acq")))
        main, others = threads.read_stacks(waiter.ident, with_others=True)
        return main, [each for each in others if each.tid == other.native_id]

    yield observe
    for module in modules:
        module.end.set()
        module.items.put(None)
    while any(thread.is_alive() for thread in started):
        if modules[0].lock.locked() and not started[0].is_alive():
            modules[0].lock.release()
            started[1].join()
        started[0].join()
        started[1].join(0.01)


@pytest.mark.parametrize(
    ("source", "library", "matters"),
    [
        (WITH_LOCK + TICKS, None, False),
        ("def main():\n    lock.acquire()\n" + TICKS, None, False),
        (WITH_LOCK + "def other():\n    with lock:\n        pause()\n", None, True),
        (WITH_LOCK + "def finish():\n    lock.release()\ndef other():\n    pause()\n", None, True),
        (
            WITH_LOCK + "def rows():\n    with lock:\n        yield\ndef other():\n    for _ in rows(): pause()\n",
            None,
            True,
        ),
        (GET + TICKS, None, True),
        (GET, "tqdm._monitor", False),
        (GET, "trainer_sidecar.training.supervisor_client", False),
        (GET, "s3transfer.futures", True),
    ],
    ids=[
        "a monitor",
        "acquire",
        "a holder",
        "a signal",
        "a generator",
        "a producer",
        "a progress bar",
        "rtj",
        "an upload",
    ],
)
def test_whether_a_thread_that_sleeps_could_end_the_wait(observe, source, library, matters):
    main, [other] = observe(source, library)
    assert (other.tid not in threads.unrelated_threads(main, [other], [main.tid, other.tid])) == matters


def test_a_loggers_thread_matters_to_a_wait_inside_that_logger(observe):
    main, [other] = observe(GET, "wandb.sdk")
    inside = main._replace(
        frames=[each._replace(module=each.module.replace("script", "wandb.run")) for each in main.frames]
    )
    assert threads.unrelated_threads(inside, [other], [main.tid, other.tid]) == set()


@pytest.mark.parametrize(("then", "may"), [("pass", False), ("lock.locked() is None and dist.send(0)", True)])
def test_whether_a_thread_may_yet_issue_a_collective(observe, then, may):
    _, others = observe(f"{GET}{TICKS}    {then}\n")
    assert threads.may_communicate(others) == may


@pytest.mark.parametrize(("module", "is_crash"), [("__main__", True), ("a_library", False)])
def test_only_an_error_that_reached_the_top_is_a_crash(monkeypatch, module, is_crash):
    exec("try:\n    1 / 0\nexcept Exception as error:\n    kept = error", names := {"__name__": module})
    monkeypatch.setattr(sys, "last_value", names["kept"], raising=False)
    assert threads.find_crash(threading.get_ident()) is None
    monkeypatch.setattr(threads, "threading", SimpleNamespace(_SHUTTING_DOWN=True))

    crash = threads.find_crash(threading.get_ident())

    assert bool(crash and crash.render().endswith("division by zero\n")) == is_crash


def test_what_goes_through_a_socket_is_counted():
    traffic = TcpByteCounter()
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        traffic.new_bytes()
        client.sendall(bytes(20_000))
        accepted.recv(20_000, socket.MSG_WAITALL)
        assert traffic.new_bytes() >= 20_000
