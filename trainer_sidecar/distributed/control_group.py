"""rtj's own gloo group over all ranks, so that its messages never interleave with the training's collectives.

Most uses have one shape: every rank does some work, and rank 0 turns the results into an answer. An exception on any
rank is raised on all of them, so that they stay in step.

The group forms on the script's store, under a prefix that no earlier group has used. torchrun keeps its store across
restarts, and a group that finds a dead rank's address there fails to form.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.errors import describe

_dist: Any = dist  # its stubs don't export the stores and backends

_TIMEOUT = timedelta(minutes=30)  # for the slowest rank's part of a save or a restore
_FIRST_POLL_SECONDS = 0.0002
_LONGEST_POLL_SECONDS = 0.05

Result = TypeVar("Result")
Answer = TypeVar("Answer")


class RankError(Exception):
    """Work failed on `rank`. Every rank raises this at the same point, so they are still in step."""

    def __init__(self, rank: int, kind: type[Exception], reason: str) -> None:
        super().__init__(f"{reason} (on rank {rank})")
        self.kind = kind
        self.reason = reason


@safe_pickle.allow_unpickling
@dataclass(frozen=True)
class _Failure:
    """An exception, as it travels to other ranks."""

    rank: int
    kind: type[Exception]
    reason: str


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    """The size of the script's default process group, or 1 without one."""
    return dist.get_world_size() if has_process_group() else 1


class ControlGroup:
    """Creating one is a collective call, as are `gather_*` and `broadcast`. By default it is this process alone."""

    def __init__(self, store: Any = None, rank: int = 0, size: int = 1, attempt: int = 0) -> None:
        self.rank, self.size = rank, size
        self.store: Any = None  # the given store, under this group's prefix; None for a rank that trains alone
        self._group: Any = None
        if size > 1:
            self._prefix = f"rtj/{agree_on_prefix(store, rank, size, attempt)}"
            while isinstance(store, _dist.PrefixStore):
                store = store.underlying_store
            self._root = store
            self.store = _dist.PrefixStore(self._prefix, store)
            options = _options_with_reachable_device(store.host) if isinstance(store, _dist.TCPStore) else None
            self._group = _dist.ProcessGroupGloo(_dist.PrefixStore("gloo", self.store), rank, size, options or _TIMEOUT)

    def connect_to_store(self) -> Any:
        """Open a new connection to the same keys as `store`."""
        root = self._root
        is_tcp = isinstance(root, _dist.TCPStore)
        own = _dist.TCPStore(root.host, root.port, is_master=False) if is_tcp else root.clone()
        return _dist.PrefixStore(self._prefix, own)

    def gather_scatter(self, work: Callable[[], Result], decide: Callable[[list[Result]], Sequence[Answer]]) -> Answer:
        """Call `work` on every rank, and have `decide` on rank 0 turn the results into one answer for each rank.

        Results and answers may hold only what `safe_pickle` allows. If either function raises on any rank, every
        rank raises `RankError`.
        """
        cause: Exception | None = None

        def call_catching(function: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal cause
            try:
                return function(*arguments)
            except Exception as error:
                cause = error
                return _Failure(self.rank, _portable_type(error), describe(error))

        result = call_catching(work)
        if self.rank == 0:
            results = [result, *(self._receive(peer) for peer in range(1, self.size))]
            failure = next((each for each in results if isinstance(each, _Failure)), None)
            answers = failure or call_catching(decide, results)
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
            for peer in range(1, self.size):
                self._send(answers[peer], peer)
            answer = answers[0]
        else:
            self._send(result, 0)
            answer = self._receive(0)
        if isinstance(answer, _Failure):
            raise RankError(answer.rank, answer.kind, answer.reason) from cause
        return answer  # type: ignore[no-any-return]

    def gather_broadcast(self, work: Callable[[], Result], decide: Callable[[list[Result]], Answer]) -> Answer:
        """Like `gather_scatter`, with the same answer for all ranks."""
        return self.gather_scatter(work, lambda results: [decide(results)] * self.size)

    def barrier(self) -> None:
        self.gather_broadcast(lambda: None, lambda _: None)

    def send_bytes(self, content: memoryview, peer: int) -> None:
        self._group.send([torch.frombuffer(content, dtype=torch.uint8)], peer, 0).wait()

    def receive_bytes(self, length: int, peer: int) -> memoryview:
        content = memoryview(bytearray(length))
        self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], peer, 0).wait()
        return content

    def broadcast(self, content: memoryview, source: int) -> None:
        """Fill `content` with what it holds on rank `source`."""
        if self.size > 1:
            self._group.broadcast(torch.frombuffer(content, dtype=torch.uint8), source).wait()

    def close(self) -> None:
        """Drop the last references to the gloo group and the store, which ends gloo's threads and connections."""
        self._group = self.store = self._root = None

    # torch's own object collectives need numpy, and pad every rank's message to the longest.
    def _send(self, message: object, peer: int) -> None:
        payload = memoryview(bytearray(safe_pickle.dump_message(message)))
        self._group.send([torch.tensor([len(payload)], device="cpu")], peer, 0).wait()
        self.send_bytes(payload, peer)

    def _receive(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([length], peer, 0).wait()
        return safe_pickle.load_message(self.receive_bytes(safe_pickle.check_message_length(int(length)), peer))


def agree_on_prefix(store: Any, rank: int, size: int, attempt: int = 0) -> str:
    """Return a new name, the same on all ranks, though `store` may hold the keys of an earlier handshake.

    Each rank posts a random nonce, and rank 0 answers every nonce that it sees with its own. A rank trusts only the
    answer to its nonce, and echoes it. Rank 0 trusts only that echo.
    """
    nonce = f"{attempt}-{os.urandom(8).hex()}"
    if rank == 0:
        _answer_nonces(store, nonce, size)
        return nonce
    store.set(f"rtj/says/{rank}", nonce)
    prefix: str = store.get(f"rtj/answer/{nonce}").decode()
    store.set(f"rtj/says/{rank}", prefix)
    return prefix


def _answer_nonces(store: Any, prefix: str, size: int) -> None:
    """On rank 0: answer with `prefix` until every other rank has echoed it."""
    waiting = [f"rtj/says/{rank}" for rank in range(1, size)]
    answered = {prefix}
    pause, deadline = _FIRST_POLL_SECONDS, time.monotonic() + store.timeout.total_seconds()
    while True:
        posted = dict(zip(waiting, (value.decode() for value in store.multi_get(waiting)), strict=True))
        if unanswered := set(posted.values()) - answered:
            store.multi_set([f"rtj/answer/{nonce}" for nonce in unanswered], [prefix] * len(unanswered))
            answered |= unanswered
        waiting = [key for key, value in posted.items() if value != prefix]
        if not waiting:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(waiting)} of {size} ranks have not entered Training, which all of them must")
        time.sleep(pause)  # a store can wait for a key to appear, but not for it to change
        pause = min(1.5 * pause, _LONGEST_POLL_SECONDS)


def _options_with_reachable_device(store_host: str) -> Any:
    """Options that make gloo listen on the address from which this rank reaches the store, or None for gloo's default.

    By default gloo listens where the host name resolves to, which a job on NCCL has never had to get right.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    address, _ = address_towards(store_host)
    if ipaddress.ip_address(address).is_loopback:  # the store's own node may know it by another name than the rest do
        return None
    gloo = _dist.ProcessGroupGloo
    options = gloo._Options()
    options._devices, options._timeout = [gloo.create_device(hostname=address)], _TIMEOUT
    return options


def _portable_type(error: Exception) -> type[Exception]:
    """The nearest class that every rank is sure to be able to unpickle."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", describe.__module__))


def address_towards(host: str) -> tuple[str, socket.AddressFamily]:
    """The local address from which `host` is reached, and so the one at which other pods reach this one.

    The host name won't do: with `hostNetwork` it may resolve to loopback. Connecting a datagram socket sends nothing.
    """
    family, kind, _, _, remote = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as datagram:
        datagram.connect(remote)
        return datagram.getsockname()[0], family
