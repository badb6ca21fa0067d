"""Only a rank's peer receives its shards or can store one, and closing either end leaves nothing running."""

import contextlib
import gc
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory.planning import SnapshotPlacement
from trainer_sidecar.checkpoint.memory.replication import ReceiverAddress, ReplicaReceiver, ReplicaSender
from trainer_sidecar.checkpoint.memory.shards import ReplicatedState
from trainer_sidecar.checkpoint.memory.writer import SnapshotWriter
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId

HEADER = ShardHeader(SnapshotId(1, 1, 2, 0), 1, 0, 5, 0)


@pytest.fixture
def receiver(shm, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    with contextlib.closing(ReplicaReceiver()) as receiver:
        receiver.start(shm.replica_slots())
        yield receiver


def test_only_the_holder_of_the_secret_can_store_a_shard_and_half_of_one_does_not_count(shm, receiver):
    with socket.create_connection(receiver.address[:2]) as other_client:
        other_client.sendall(os.urandom(32))
        assert other_client.recv(1) == b""
    sender = ReplicaSender(receiver.address)

    for step, body in ((1, b"first"), (2, b"whole"), (3, b"ha")):
        sender.send(ShardHeader(SnapshotId(1, step, 2, 0), 1, 0, 5, 0), memoryview(body))
    sender.close()

    wait_for(lambda: [each.header.snapshot_id.step for each in shm.copies()] == [2], "the third to replace the first")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(receiver.address[:2])


def send_to_a_listener(secret, answer):
    """Return all that the listener receives, and the sender's error."""
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        sender = ReplicaSender(ReceiverAddress(*listener.getsockname(), secret))
        sending = pool.submit(sender.send, HEADER, memoryview(b"state"))
        with listener.accept()[0] as connection, connection.makefile("rb") as stream:
            proof = stream.read(32)
            connection.sendall(answer(proof))
            error = sending.exception()
            sender.close()
            return proof + stream.read(), error


@pytest.mark.parametrize("answer", [lambda _: bytes(32), lambda proof: proof], ids=["a guess", "an echo"])
def test_another_listener_at_the_peers_address_gets_neither_the_secret_nor_a_shard(receiver, answer):
    received, error = send_to_a_listener(receiver.address.secret, answer)

    assert isinstance(error, ConnectionRefusedError)
    assert len(received) == 32 and received != receiver.address.secret


def test_the_bare_secret_is_not_accepted(shm, receiver):
    with socket.create_connection(receiver.address[:2]) as connection:
        connection.sendall(receiver.address.secret)

        assert connection.recv(1) == b""


def test_silent_clients_do_not_keep_the_sender_out(shm, receiver):
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(receiver.address[:2])) for _ in range(70)]
        assert silent[0].recv(1) == b""

        stack.enter_context(contextlib.closing(ReplicaSender(receiver.address))).send(HEADER, memoryview(b"state"))

        wait_for(shm.copies, "the shard")
        assert silent[-1].recv(1) == b""


@pytest.mark.parametrize("is_link", [False, True])
def test_no_shard_goes_into_a_folder_that_someone_else_has_prepared(shm, tmp_path, is_link):
    if is_link:
        shm.path.parent.symlink_to(tmp_path)
    else:
        shm.path.parent.mkdir()
        shm.path.parent.chmod(0o777)

    with pytest.raises(PermissionError, match="another user"):
        shm.own_slots().make_room(1)


def test_closing_a_sender_interrupts_a_peer_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        sender = ReplicaSender(ReceiverAddress(*listener.getsockname(), bytes(32)))
        sending = pool.submit(sender.send, HEADER, memoryview(b"state"))
        with listener.accept()[0]:
            sender.close()

            assert isinstance(sending.exception(timeout=30), OSError)


def threads_descriptors_and_slots(shm):
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(shm.path) in line]
    return set(threading.enumerate()), set(os.listdir("/proc/self/fd")), mappings


@pytest.mark.parametrize("has_failed", [False, True])
def test_a_closed_writer_leaves_only_its_files_and_another_takes_them_over(shm, monkeypatch, has_failed):
    """The rank is its own peer. The first writer takes no snapshot, so its receiver is still waiting for a sender."""
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    state, replicated = {"model": torch.nn.Linear(2, 2)}, ReplicatedState({}, frozenset(), frozenset())
    gc.collect()
    threads, descriptors, _ = threads_descriptors_and_slots(shm)

    def steps_held():
        return sorted(copy.header.snapshot_id.step for copy in shm.copies())

    for step, held in ((None, []), (1, [1, 1]), (2, [1, 1, 2, 2])):
        receiver = ReplicaReceiver()
        placement = SnapshotPlacement(replicated, receiver, receiver.address)
        writer = SnapshotWriter(SimpleNamespace(rank=0, size=1), shm, placement, state, pytest.fail)
        if step:
            writer.take(1, step, 60.0, dict)
        wait_for(lambda: steps_held() == held, "the shard and its replica")  # noqa: B023

        wait_for(lambda: writer.close(is_needed=True, has_failed=has_failed), "the threads")  # noqa: B023

        threads_now, descriptors_now, mappings = threads_descriptors_and_slots(shm)
        assert (threads_now - threads, descriptors_now - descriptors, mappings) == (set(), set(), [])
        assert steps_held() == held
