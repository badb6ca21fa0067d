"""Giving the ranks a name for this run of theirs, on a store that may still hold an earlier run's keys.

torchrun keeps its store across restarts, and a group that finds a dead rank's address there fails to form. So a rank
trusts only the answer to a number that it has just made up, and rank 0 only an echo of its own.

A further gloo group over all ranks.

The ranks as one team, on a gloo group of their own, so that nothing here interleaves with training's collectives.
"""

from __future__ import annotations

import ipaddress
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.errors import describe
from trainer_sidecar.network import address_towards

_FIRST_PAUSE_SECONDS = 0.0002
_LONGEST_PAUSE_SECONDS = 0.05


def agree_on_prefix(store: Any, rank: int, size: int) -> str:
    made_up = os.urandom(8).hex()
    if rank == 0:
        _answer_everyone(store, made_up, size)
        return made_up
    store.set(f"rtj/says/{rank}", made_up)
    run: str = store.get(f"rtj/answer/{made_up}").decode()
    store.set(f"rtj/says/{rank}", run)
    return run


def _answer_everyone(store: Any, run: str, size: int) -> None:
    waiting = [f"rtj/says/{rank}" for rank in range(1, size)]
    answered = {run}
    pause, deadline = _FIRST_PAUSE_SECONDS, time.monotonic() + store.timeout.total_seconds()
    while True:
        said = dict(zip(waiting, (value.decode() for value in store.multi_get(waiting)), strict=True))
        if unanswered := set(said.values()) - answered:
            store.multi_set([f"rtj/answer/{number}" for number in unanswered], [run] * len(unanswered))
            answered |= unanswered
        waiting = [key for key, number in said.items() if number != run]
        if not waiting:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(waiting)} of {size} ranks have not entered Training, which all of them must")
        time.sleep(pause)  # a store can wait for a key to appear, but not for it to change
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)


_Gloo: Any = c10d.ProcessGroupGloo


def gloo_group(store: Any, store_host: str | None, rank: int, size: int, timeout: timedelta) -> Any:
    """A collective call."""
    options = _options_with_a_reachable_device(store_host, timeout)
    return _Gloo(store, rank, size, options or timeout)


def _options_with_a_reachable_device(store_host: str | None, timeout: timedelta) -> Any:
    """By itself gloo listens where the host name resolves to, which a job on NCCL has never had to get right."""
    if not store_host or os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    address, _ = address_towards(store_host)
    if ipaddress.ip_address(address).is_loopback:  # the store's own node may know it by another name than the rest do
        return None
    options = _Gloo._Options()
    options._devices, options._timeout = [_Gloo.create_device(hostname=address)], timeout
    return options


_TIMEOUT = timedelta(minutes=30)  # for the slowest rank's part of a save or a restore

Report = TypeVar("Report")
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
    rank: int
    kind: type[Exception]
    reason: str


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if has_process_group() else 1


class ControlGroup:
    """Creating one is a collective call. Without a process group, the team is this process alone."""

    def __init__(self) -> None:
        self.size = world_size()
        self.rank = dist.get_rank() if self.size > 1 else 0
        self.store: Any = None  # the process group's, under a prefix that no other run has used
        self._group: Any = None
        if self.size > 1:
            store: Any = dist.distributed_c10d._get_default_store()
            run = agree_on_prefix(store, self.rank, self.size)
            while isinstance(store, c10d.PrefixStore):
                store = store.underlying_store
            self._root, self._prefix = store, f"rtj/{run}"
            self.store = c10d.PrefixStore(self._prefix, store)
            host = store.host if isinstance(store, c10d.TCPStore) else None
            self._group = gloo_group(c10d.PrefixStore("gloo", self.store), host, self.rank, self.size, _TIMEOUT)

    is_up_to_date = True

    def connect_to_store(self) -> Any:
        """The same keys as `store`, on a new connection."""
        root = self._root
        own = c10d.TCPStore(root.host, root.port, is_master=False) if isinstance(root, c10d.TCPStore) else root.clone()
        return c10d.PrefixStore(self._prefix, own)

    def gather_scatter(self, work: Callable[[], Report], decide: Callable[[list[Report]], Sequence[Answer]]) -> Answer:
        """Every rank does `work`; rank 0 turns the reports into one answer for each rank.

        Both are made of built-in types and of classes that are `safe_pickle.allow_unpickling`.
        """
        cause: Exception | None = None

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            nonlocal cause
            try:
                return function(*arguments)
            except Exception as error:
                cause = error
                return _Failure(self.rank, _portable_type(error), describe(error))

        report = attempt(work)
        if self.rank == 0:
            reports = [report, *(self._receive(peer) for peer in range(1, self.size))]
            failure = next((each for each in reports if isinstance(each, _Failure)), None)
            answers = failure or attempt(decide, reports)
            if isinstance(answers, _Failure):
                answers = [answers] * self.size
            for peer in range(1, self.size):
                self._send(answers[peer], peer)
            answer = answers[0]
        else:
            self._send(report, 0)
            answer = self._receive(0)
        if isinstance(answer, _Failure):
            raise RankError(answer.rank, answer.kind, answer.reason) from cause
        return answer  # type: ignore[no-any-return]

    def gather_broadcast(self, work: Callable[[], Report], decide: Callable[[list[Report]], Answer]) -> Answer:
        """Like `exchange`, with one answer for all."""
        return self.gather_scatter(work, lambda reports: [decide(reports)] * self.size)

    def send_bytes(self, content: memoryview, peer: int) -> None:
        self._group.send([torch.frombuffer(content, dtype=torch.uint8)], peer, 0).wait()

    def receive_bytes(self, length: int, peer: int) -> memoryview:
        content = memoryview(bytearray(length))
        self._group.recv([torch.frombuffer(content, dtype=torch.uint8)], peer, 0).wait()
        return content

    def broadcast(self, content: memoryview, source: int) -> None:
        """Fill `content` with what it holds on `source`."""
        if self.size > 1:
            self._group.broadcast(torch.frombuffer(content, dtype=torch.uint8), source).wait()

    def close(self) -> None:
        self._group = self.store = self._root = None

    # torch's object collectives need numpy, and pad every rank's message to the longest.
    def _send(self, message: object, peer: int) -> None:
        payload = memoryview(bytearray(safe_pickle.dump_message(message)))
        self._group.send([torch.tensor([len(payload)], device="cpu")], peer, 0).wait()
        self.send_bytes(payload, peer)

    def _receive(self, peer: int) -> Any:
        length = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._group.recv([length], peer, 0).wait()
        return safe_pickle.load_message(self.receive_bytes(safe_pickle.check_message_length(int(length)), peer))


def _portable_type(error: Exception) -> type[Exception]:
    """The nearest class that every rank is sure to be able to unpickle."""
    return next(kind for kind in type(error).__mro__ if kind.__module__ in ("builtins", describe.__module__))
