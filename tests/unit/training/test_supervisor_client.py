import queue
import socket
import tempfile
import threading

import pytest

from tests.waiting import PATIENCE
from trainer_sidecar.protocol import wire
from trainer_sidecar.protocol.rank import FROM_RANK, Hello, Saved, SaveSettings, Stepped
from trainer_sidecar.training.supervisor_client import SupervisorConnection


@pytest.fixture
def linked():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        told = queue.Queue()
        link = SupervisorConnection(f"{folder}/socket", Hello(1, 0, 99), told.put)
        with listener.accept()[0] as supervisor:
            yield link, supervisor, told


def test_a_supervisor_that_does_not_read_blocks_nothing_and_misses_only_old_steps(linked):
    link, supervisor, _ = linked
    for step in range(20_000):
        link.send(Stepped(step, 0.1))
    link.send(Saved(19_999, 1.0))
    link.send(Stepped(20_000, 0.1))
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(supervisor.makefile("rb")))
    reader.start()
    link.close()
    reader.join()
    heard = [wire.decode(line, *FROM_RANK) for line in lines]
    assert heard[0] == Hello(1, 0, 99)
    assert heard[-3:] == [Stepped(19_999, 0.1), Saved(19_999, 1.0), Stepped(20_000, 0.1)]
    assert len(heard) < 20_000


def test_a_supervisor_that_is_gone_raises_nothing(linked):
    link, supervisor, _ = linked
    supervisor.close()
    for step in range(3):
        link.send(Stepped(step, 0.1))
    link.close()


def test_settings_arrive_in_pieces_and_among_nonsense(linked):
    link, supervisor, told = linked
    for byte in b"nonsense\n" + wire.encode(Hello(1, 1, 1)) + wire.encode(SaveSettings(5.0, 2, 1)):
        supervisor.send(bytes([byte]))
    assert told.get(timeout=PATIENCE) == SaveSettings(5.0, 2, 1)
    link.close()
