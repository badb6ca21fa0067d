"""Detects whether a `state_dict` that failed on this rank has left it out of step with the other ranks.

A `state_dict` may make collective calls. If it fails between two of them on some ranks, the others wait in a call that
will never be matched, and only a restart helps. If all ranks have made the same calls, training can continue.

So each rank counts the collective calls that it makes while it takes its state. It publishes the count on the store,
without waiting, the first time, and afterwards only if there were any. Only a rank that fails reads the others' counts.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from trainer_sidecar.distributed.control_group import ControlGroup

Counts = Mapping[str, int]  # of collective calls, by process group
_Published = tuple[bool, Counts]  # whether the rank has made all of its calls, and its counts so far

_SLOW_SECONDS = 0.5  # a rank that takes longer may be waiting for one that has failed, so a thread publishes for it
_TIMEOUT_SECONDS = 600.0  # for the other ranks to get to the same step
_MAX_POLL_SECONDS = 0.5


class CollectiveCounter:
    """Put `begin` and `end` around the `state_dict` calls of one step. After a failure, ask `are_matched`."""

    def __init__(self, control_group: ControlGroup) -> None:
        self._control_group = control_group
        self._step = 0
        self._at_begin: Counts = {}
        self._made: Counts = {}
        self._made_last_time: Counts | None = None
        self._published: dict[str, _Published] = {}  # by step
        self._has_ended = threading.Event()
        self._publisher: threading.Thread | None = None

    def begin(self, step: int) -> None:
        if self._control_group.size == 1:
            return
        self._made_last_time = self._made if self._step else None
        self._step, self._at_begin = step, _total_counts()
        if self._is_publishing:
            self._has_ended.clear()
            self._publisher = threading.Thread(target=self._publish_while_slow, name="rtj-collectives", daemon=True)
            self._publisher.start()

    def end(self) -> None:
        if self._control_group.size == 1:
            return
        self._made = self._counts_since_begin()
        if publisher := self._publisher:
            self._publisher = None
            self._has_ended.set()
            publisher.join()
            self._publish(True, self._made)

    def are_matched(self) -> bool:
        """Return whether this rank has made exactly the calls that the others make. It may wait for their counts."""
        if self._control_group.size == 1 or not self._is_publishing:
            return not any(self._made.values())
        store, keys = self._control_group.store, [_key(rank) for rank in self._publishing_ranks()]
        deadline, pause = time.monotonic() + _TIMEOUT_SECONDS, 0.001
        while time.monotonic() < deadline:
            if store.check(keys):
                published = [json.loads(each).get(str(self._step)) for each in store.multi_get(keys)]
                if (answer := counts_match(self._made, published)) is not None:
                    return answer
            time.sleep(pause := min(2 * pause, _MAX_POLL_SECONDS))
        return False

    @property
    def _is_publishing(self) -> bool:
        return self._made_last_time is None or any(self._made_last_time.values())

    def _publishing_ranks(self) -> set[int]:
        """Return the ranks that are sure to publish: the first time all, and then those that shared a call with us."""
        if self._made_last_time is None:
            return set(range(self._control_group.size))
        groups = [group for name, group in _process_groups().items() if self._made_last_time.get(name)]
        return {self._control_group.rank, *(rank for group in groups for rank in dist.get_process_group_ranks(group))}

    def _counts_since_begin(self) -> Counts:
        return {name: count - self._at_begin.get(name, 0) for name, count in _total_counts().items()}

    def _publish_while_slow(self) -> None:
        while not self._has_ended.wait(_SLOW_SECONDS):
            self._publish(False, self._counts_since_begin())

    def _publish(self, is_final: bool, counts: Counts) -> None:
        """The previous step's counts stay, since this rank may be one snapshot ahead of the rank that reads them."""
        if self._published.get(str(self._step)) != (is_final, counts):
            self._published = dict([*{**self._published, str(self._step): (is_final, counts)}.items()][-2:])
            with contextlib.suppress(RuntimeError):  # the training will notice a lost store
                self._control_group.store.set(_key(self._control_group.rank), json.dumps(self._published))


def counts_match(own: Counts, published: list[_Published | None]) -> bool | None:
    """Return whether all ranks make the `own` calls in the groups that they share with us. None means too early."""
    for is_final, counts in filter(None, published):
        for name in own.keys() & counts.keys():
            if counts[name] > own[name] or (is_final and counts[name] < own[name]):
                return False
    return True if all(each and each[0] for each in published) else None


def is_collective_error(error: BaseException) -> bool:
    """Whether a collective call itself failed, as when a peer has died. gloo's errors have no class of their own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def _key(rank: int) -> str:
    return f"snapshots/collectives/{rank}"


def _process_groups() -> dict[str, Any]:
    return {name: group for group, name in list(dist.distributed_c10d._world.pg_names.items())}


def _total_counts() -> Counts:
    counts = {}
    for name, group in _process_groups().items():
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend counts
            backends = [group._get_backend(device) for device in group._device_types]
            counts[name] = sum(backend._get_sequence_number_for_group() for backend in backends)
    return counts
