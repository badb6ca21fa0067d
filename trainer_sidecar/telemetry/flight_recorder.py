"""Finds out which process groups this process has, and how far it has got with their collectives.

The counts come from torch's two flight recorders, whose whole API is private. Both count by an id that is local to the
process, and mix sends and receives into the counts. On gloo, two threads finish collectives, so the last one finished
may not be the newest, and only the list of entries is reliable. That list is slow to get, and on NCCL getting it would
call CUDA from the sampler's thread, so there the counts must do.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import Function, Purpose

_MAX_GROUPS = 64
_LISTING_SHARE = 0.01  # of a core; the GIL is held for some 0.1 s when the recorder is full
_MAX_SECONDS_BETWEEN_LISTINGS = 8.0

_Dump = Callable[[bool, bool], bytes]  # its arguments: whether to list the entries, and whether only the active ones


def set_env_defaults(env: MutableMapping[str, str]) -> None:
    """Turn the flight recorder on, unless the user has configured it. Call this before any process group is made."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:  # the older name
        env.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # before torch 2.11, the recorder is off without it
    env.setdefault("NCCL_SET_THREAD_NAME", "1")  # so that NCCL's polling does not count as the rank's work


class _Counters(NamedTuple):
    queued: int = 0
    started: int = 0
    finished: int = 0


@dataclass(frozen=True)
class GroupBackend:
    """One backend of a live process group."""

    name: str
    first_rank: int  # groups that were split from one another can share a name
    issued: int  # on NCCL, collectives alone
    device_id: int | None  # its id in NCCL's recorder; None for gloo

    def counts(self, queued: int, started: int, finished: int) -> CollectiveCounts:
        backend = "gloo" if self.device_id is None else "nccl"
        return CollectiveCounts(f"{backend}:{self.name[-48:]}@{self.first_rank}", queued, started, finished)


class FlightRecorder:
    """Reads gloo's recorder (the host's) and NCCL's (the device's). `groups` lists the live process groups."""

    def __init__(self, dump_host: _Dump | None, dump_device: _Dump | None, groups: Callable[[], list[GroupBackend]]):
        self._dump_host = dump_host
        self._dump_device = dump_device
        self._groups = groups
        self._host: dict[int, _Counters] = {}
        self._device: dict[int, _Counters] = {}
        self._issued_on_host = 0
        self._listed: dict[int, _Counters] = {}  # the host's counts when the entries were last listed
        self._entries: dict[str, _Counters] = {}
        self._next_listing = 0.0

    @classmethod
    def of_torch(cls) -> FlightRecorder:
        dumps = torch_compat.DUMP_GLOO_TRACE.find(), torch_compat.DUMP_NCCL_TRACE.find()
        return cls(*dumps, lambda: live_groups(torch_compat.WORLD.find()))

    def poll(self) -> bool:
        """Read the counts, which takes microseconds, and return whether there was progress."""
        finished, host, issued = self._finished_counts(), self._host, self._issued_on_host
        self._issued_on_host = sum(group.issued for group in self._groups() if group.device_id is None)
        self._host, self._device = _counts(self._dump_host), _counts(self._dump_device)
        # gloo numbers its sends and receives, but does not record them.
        return self._finished_counts() != finished or (self._issued_on_host > issued and self._host == host)

    @property
    def device_waits(self) -> bool:
        """Whether a collective, send or receive is unfinished on the GPU, other than in a destroyed group."""
        unfinished = {key for key, counts in self._device.items() if counts.queued != counts.finished}
        groups = self._groups() if unfinished else []
        return any(group.device_id in unfinished for group in groups) if groups else bool(unfinished)

    def describe(self, now: float) -> tuple[bool, tuple[CollectiveCounts, ...]]:
        """Return whether a collective is unfinished on gloo, and each group's counts, with unfinished ones first."""
        if self._host != self._listed and now >= self._next_listing:
            self._list_entries(now)
        entries = self._entries if self._host == self._listed else {}
        sequences, waiting = [], False
        for group in self._groups():
            if not group.issued and group.device_id not in self._device:
                sequences.append(group.counts(0, 0, 0))
            elif group.device_id is None:
                if counts := entries.get(group.name):
                    waiting |= counts.queued > counts.finished
                    sequences.append(group.counts(*counts))
            elif counts := self._device.get(group.device_id):
                sequences += _on_device(group, counts)
        sequences.sort(key=lambda each: (each.queued == each.finished, -each.queued))
        return waiting, tuple(sequences[:_MAX_GROUPS])

    def _finished_counts(self) -> list[dict[int, int]]:
        return [
            {key: each.finished for key, each in side.items() if each.finished} for side in (self._host, self._device)
        ]

    def _list_entries(self, now: float) -> None:
        began = time.thread_time()
        try:
            self._entries = _by_group(json.loads(self._dump_host(True, False)).get("entries", []))  # type: ignore[misc]
        except Exception:
            self._entries = {}
        self._listed = self._host
        self._next_listing = now + min((time.thread_time() - began) / _LISTING_SHARE, _MAX_SECONDS_BETWEEN_LISTINGS)


def live_groups(world: Any) -> list[GroupBackend]:
    """List the backends of the groups in `torch_compat.WORLD`. The list is empty if torch's internals have changed."""
    try:
        return [group for handle, name in list(world.pg_names.items()) for group in _backends(world, handle, name)]
    except Exception:
        return []


def _backends(world: Any, handle: Any, name: str) -> Iterator[GroupBackend]:
    backends = {type(each).__name__: each for each in map(handle._get_backend, handle._device_types)}
    first_rank = min(world.pg_group_ranks[handle])
    if gloo := backends.get("ProcessGroupGloo"):
        yield GroupBackend(name, first_rank, gloo._get_sequence_number_for_group(), None)
    if nccl := backends.get("ProcessGroupNCCL"):
        yield GroupBackend(name, first_rank, nccl._get_sequence_number_for_group(), nccl.uid)


def _counts(dump: _Dump | None) -> dict[int, _Counters]:
    try:
        statuses = json.loads(dump(False, False))["pg_status"] if dump else {}
        return {
            int(key): _Counters(
                *(max(0, int(status[f"last_{what}_collective"])) for what in ("enqueued", "started", "completed"))
            )
            for key, status in statuses.items()
        }
    except Exception:
        return {}


def _on_device(group: GroupBackend, counts: _Counters) -> Iterator[CollectiveCounts]:
    """Yield the group's collectives, if they can be told from sends and receives, which share the same counters."""
    if counts.queued == counts.finished:
        yield group.counts(group.issued, group.issued, group.issued)
    elif counts.queued == group.issued:
        finished = min(counts.finished, group.issued - 1)
        yield group.counts(group.issued, max(finished, min(counts.started, group.issued)), finished)


def _by_group(entries: list[Mapping[str, Any]]) -> dict[str, _Counters]:
    """Count gloo's entries, which come oldest first. A destroyed group may have left its name to a newer one."""
    newest = {entry["process_group"][0]: entry for entry in entries if not entry["is_p2p"]}
    finished = {name: entry["collective_seq_id"] for name, entry in newest.items()}
    for entry in entries:
        name = entry["process_group"][0]
        if not (entry["retired"] or entry["is_p2p"]) and entry["pg_id"] == newest[name]["pg_id"]:
            finished[name] = min(finished[name], entry["collective_seq_id"] - 1)
    return {
        name: _Counters(entry["collective_seq_id"], entry["collective_seq_id"], finished[name])
        for name, entry in newest.items()
    }


def patch_process_groups(
    distributed: Any, on_default_group: Callable[[int, int], None], on_timeout: Callable[[float], None]
) -> None:
    """Report what the script does with `torch.distributed`.

    `on_default_group` gets this process's rank and the world size. `on_timeout` gets the seconds of each timeout that
    is not torch's default.
    """

    def wrap_update(original: Function) -> Function:
        def update_default_group(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            with contextlib.suppress(Exception):
                on_default_group(distributed.group.WORLD.rank(), distributed.group.WORLD.size())
            return result

        return update_default_group

    def wrap_with_timeout(original: Function) -> Function:
        def report_timeout(*arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):
                given = inspect.signature(original).bind(*arguments, **options).arguments
                timeout, default_for = given.get("timeout"), torch_compat.DEFAULT_TIMEOUT.find()
                # A default is that very object, whereas a script's own timeout may only be equal to it.
                if timeout and not ("backend" in given and timeout is default_for(given["backend"])):
                    on_timeout(timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout))
            return original(*arguments, **options)

        return report_timeout

    patches.install(Purpose.DEFAULT_GROUP, wrap_update)
    patches.install(Purpose.COLLECTIVE_TIMEOUT, wrap_with_timeout)
