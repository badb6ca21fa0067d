"""The rank's end of the socket to its supervisor."""

import queue
import socket
import tempfile
import threading

import pytest

from tests.waiting import PATIENCE
from trainer_sidecar.protocol import wire
from trainer_sidecar.protocol.rank import FROM_RANK, Hello, Saved, SaveSettings
from trainer_sidecar.training.supervisor_client import SupervisorConnection


@pytest.fixture
def connected():
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        received = queue.Queue()
        connection = SupervisorConnection(f"{folder}/socket", Hello(1, 0, 99), received.put)
        with listener.accept()[0] as supervisor:
            yield connection, supervisor, received


def test_a_supervisor_that_does_not_read_blocks_nothing_and_gets_every_message_later(connected):
    connection, supervisor, _ = connected
    messages = [Saved(step, 0.1) for step in range(10_000)]  # far more than the socket holds
    for message in messages:
        connection.send(message)
    lines = []
    reader = threading.Thread(target=lambda: lines.extend(supervisor.makefile("rb")))
    reader.start()
    connection.close()
    reader.join()
    assert [wire.decode(line, *FROM_RANK) for line in lines] == [Hello(1, 0, 99), *messages]


def test_a_supervisor_that_is_gone_raises_nothing(connected):
    connection, supervisor, _ = connected
    supervisor.close()
    for step in range(3):
        connection.send(Saved(step, 0.1))
    connection.close()


def test_settings_arrive_in_pieces_and_among_nonsense(connected):
    connection, supervisor, received = connected
    for byte in b"nonsense\n" + wire.encode(Hello(1, 1, 1)) + wire.encode(SaveSettings(5.0, 2, 1)):
        supervisor.send(bytes([byte]))
    assert received.get(timeout=PATIENCE) == SaveSettings(5.0, 2, 1)
    connection.close()
