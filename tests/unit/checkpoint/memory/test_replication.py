"""Only a rank's peer gets or leaves its snapshots."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory.replication import ReceiverAddress, ReplicaReceiver, ReplicaSender
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId

HEADER = ShardHeader(SnapshotId(1, 1, 2, 0), 1, 0, 5, 0)


@pytest.fixture
def inlet(home, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with contextlib.closing(ReplicaReceiver()) as inlet:
        inlet.start(home.pair("guest"))
        yield inlet


def test_only_the_holder_of_the_secret_can_leave_a_piece_and_half_of_one_does_not_count(home, inlet):
    with socket.create_connection(inlet.address[:2]) as stranger:
        stranger.sendall(os.urandom(32))
        assert stranger.recv(1) == b""
    outlet = ReplicaSender(inlet.address)

    for step, body in ((1, b"first"), (2, b"whole"), (3, b"ha")):
        outlet.send(ShardHeader(SnapshotId(1, step, 2, 0), 1, 0, 5, 0), memoryview(body))
    outlet.close()

    wait_for(lambda: [each.header.snapshot_id.step for each in home.copies()] == [2], "the third to replace the first")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(inlet.address[:2])


def send_to_a_listener(secret, answer):
    """Return all that the listener hears, and the sender's error."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        outlet = ReplicaSender(ReceiverAddress(*listener.getsockname(), secret))
        sending = pool.submit(outlet.send, HEADER, memoryview(b"state"))
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            greeting = stream.read(32)
            connection.sendall(answer(greeting))
            error = sending.exception()
            outlet.close()
            return greeting + stream.read(), error


@pytest.mark.parametrize("answer", [lambda _: bytes(32), lambda greeting: greeting], ids=["a guess", "an echo"])
def test_a_stranger_at_the_peers_address_gets_neither_the_secret_nor_a_piece(inlet, answer):
    heard, error = send_to_a_listener(inlet.address.secret, answer)

    assert isinstance(error, ConnectionRefusedError)
    assert len(heard) == 32 and heard != inlet.address.secret


def test_the_bare_secret_is_not_accepted(home, inlet):
    with socket.create_connection(inlet.address[:2]) as connection:
        connection.sendall(inlet.address.secret)

        assert connection.recv(1) == b""


def test_silent_strangers_do_not_keep_the_guest_out(home, inlet):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(inlet.address[:2])) for _ in range(70)]
        assert silent[0].recv(1) == b""

        stack.enter_context(contextlib.closing(ReplicaSender(inlet.address))).send(HEADER, memoryview(b"state"))

        wait_for(home.copies, "the piece")
        assert silent[-1].recv(1) == b""


@pytest.mark.parametrize("is_link", [False, True])
def test_no_piece_goes_into_a_folder_that_someone_else_has_prepared(home, tmp_path, is_link):
    if is_link:
        home.path.parent.symlink_to(tmp_path)
    else:
        home.path.parent.mkdir()
        home.path.parent.chmod(0o777)

    with pytest.raises(PermissionError, match="another user"):
        home.pair("own").make_room(1)
