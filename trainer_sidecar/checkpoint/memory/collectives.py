"""A `state_dict` may make collective calls. One that fails on some ranks can leave them calls behind the others.

Each rank counts the calls that it makes for a snapshot. For the first one, and for later ones if those make any, it
posts its count on the store without waiting. Only a rank that fails reads the others' counts.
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

Counts = Mapping[str, int]  # by process group

_SLOW_SECONDS = 0.5  # a rank that takes longer may be waiting for one that has failed, so a thread posts for it
_PATIENCE_SECONDS = 600.0  # for the other ranks to get to this snapshot
_LONGEST_PAUSE_SECONDS = 0.5


class CollectiveCounter:
    """Put `begin` and `end` around the calls for one snapshot."""

    def __init__(self, control_group: ControlGroup) -> None:
        self._control_group = control_group
        self._step = 0
        self._before: Counts = {}
        self._made: Counts = {}
        self._usual: Counts | None = None  # those of the snapshot before
        self._posts: dict[str, tuple[bool, Counts]] = {}  # by step: whether they are all made, and the counts
        self._has_ended = threading.Event()
        self._poster: threading.Thread | None = None

    def begin(self, step: int) -> None:
        if self._control_group.size == 1:
            return
        self._usual = self._made if self._step else None
        self._step, self._before = step, _so_far()
        if self._is_posted:
            self._has_ended.clear()
            self._poster = threading.Thread(target=self._post_while_slow, name="rtj-collectives", daemon=True)
            self._poster.start()

    def end(self) -> None:
        if self._control_group.size == 1:
            return
        self._made = self._since_begin()
        if poster := self._poster:
            self._poster = None
            self._has_ended.set()
            poster.join()
            self._post(True, self._made)

    def are_matched(self) -> bool:
        """After a failure: say whether this rank has made just the calls that the others make. It may wait for them."""
        if self._control_group.size == 1 or not self._is_posted:
            return not any(self._made.values())
        keys = [_key(rank) for rank in self._partners()]
        deadline, pause = time.monotonic() + _PATIENCE_SECONDS, 0.001
        while time.monotonic() < deadline:
            if self._control_group.store.check(keys):
                posts = [json.loads(each).get(str(self._step)) for each in self._control_group.store.multi_get(keys)]
                if (answer := counts_match(self._made, posts)) is not None:
                    return answer
            time.sleep(pause := min(2 * pause, _LONGEST_PAUSE_SECONDS))
        return False

    @property
    def _is_posted(self) -> bool:
        return self._usual is None or any(self._usual.values())

    def _partners(self) -> set[int]:
        """Other ranks may post nothing."""
        if self._usual is None:
            return set(range(self._control_group.size))
        groups = [group for name, group in _groups().items() if self._usual.get(name)]
        return {self._control_group.rank, *(rank for group in groups for rank in dist.get_process_group_ranks(group))}

    def _since_begin(self) -> Counts:
        return {name: count - self._before.get(name, 0) for name, count in _so_far().items()}

    def _post_while_slow(self) -> None:
        while not self._has_ended.wait(_SLOW_SECONDS):
            self._post(False, self._since_begin())

    def _post(self, is_final: bool, counts: Counts) -> None:
        """The snapshot before stays, since this rank may be a snapshot ahead of the one that reads it."""
        if self._posts.get(str(self._step)) != (is_final, counts):
            self._posts = dict([*{**self._posts, str(self._step): (is_final, counts)}.items()][-2:])
            with contextlib.suppress(RuntimeError):  # the training will notice a lost store
                self._control_group.store.set(_key(self._control_group.rank), json.dumps(self._posts))


def counts_match(own: Counts, posts: list[tuple[bool, Counts] | None]) -> bool | None:
    """Whether all ranks make the `own` calls in the groups that they share with this one. None is too early."""
    for is_final, counts in filter(None, posts):
        for name in own.keys() & counts.keys():
            if counts[name] > own[name] or (is_final and counts[name] < own[name]):
                return False
    return True if all(post and post[0] for post in posts) else None


def is_collective_error(error: BaseException) -> bool:
    """As when a peer has died. gloo's errors have no class of their own."""
    return isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and "gloo/transport" in str(error))


def _key(rank: int) -> str:
    return f"snapshots/collectives/{rank}"


def _groups() -> dict[str, Any]:
    return {name: group for group, name in list(dist.distributed_c10d._world.pg_names.items())}


def _so_far() -> Counts:
    counts = {}
    for name, group in _groups().items():
        with contextlib.suppress(AttributeError, RuntimeError):  # not every backend counts
            backends = [group._get_backend(device) for device in group._device_types]
            counts[name] = sum(backend._get_sequence_number_for_group() for backend in backends)
    return counts
