"""How far this process has got with its collectives, from torch's flight recorders. All of their API is private.

Both recorders count by an id that is local to the process, and mix sends and receives into the counts. On gloo, two
threads finish collectives, so the last one finished may not be the newest: only the list of entries is reliable.
That list is slow to get, and on NCCL it would call CUDA from this thread, so there the counts must do.

Hooks on torch.distributed, for the process groups that a script makes and the timeouts that it gives them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import json
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

from trainer_sidecar.protocol.heartbeat import CollectiveCounts
from trainer_sidecar.telemetry.patches import Function, replace

_MAX_SEQUENCES = 64
_LISTING_SHARE = 0.01  # of a core; the GIL is held for some 0.1 s when the recorder is full
_MAX_SECONDS_BETWEEN_LISTINGS = 8.0


def set_env_defaults(env: MutableMapping[str, str]) -> None:
    """Call this before any process group is made."""
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:  # the older name
        env.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # before torch 2.11, the recorder is off without it
    env.setdefault("NCCL_SET_THREAD_NAME", "1")  # so that NCCL's polling does not count as the rank's work


class Counts(NamedTuple):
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

    def sequence(self, queued: int, started: int, finished: int) -> CollectiveCounts:
        backend = "gloo" if self.device_id is None else "nccl"
        return CollectiveCounts(f"{backend}:{self.name[-48:]}@{self.first_rank}", queued, started, finished)


class FlightRecorder:
    """`c10d` is torch's native module, and `groups` lists the live groups."""

    def __init__(self, c10d: object, groups: Callable[[], list[GroupBackend]]) -> None:
        self._dump_host = getattr(c10d, "_dump_fr_trace_json", None)
        self._dump_device = getattr(c10d, "_dump_nccl_trace_json", None)
        self._groups = groups
        self._host: dict[int, Counts] = {}
        self._device: dict[int, Counts] = {}
        self._issued_on_host = 0
        self._listed: dict[int, Counts] = {}  # the host's counts when the entries were last listed
        self._entries: dict[str, Counts] = {}
        self._next_listing = 0.0

    def poll(self) -> bool:
        """Read the counts, which takes microseconds, and say whether there was a beat."""
        finished, host, issued = self._finished(), self._host, self._issued_on_host
        self._issued_on_host = sum(group.issued for group in self._groups() if group.device_id is None)
        self._host, self._device = _counts(self._dump_host), _counts(self._dump_device)
        # gloo numbers its sends and receives, but does not record them.
        return self._finished() != finished or (self._issued_on_host > issued and self._host == host)

    @property
    def device_waits(self) -> bool:
        """Whether a collective, send or receive is unfinished on the GPU, other than in a destroyed group."""
        unfinished = {key for key, counts in self._device.items() if counts.queued != counts.finished}
        groups = self._groups() if unfinished else []
        return any(group.device_id in unfinished for group in groups) if groups else bool(unfinished)

    def describe(self, now: float) -> tuple[bool, tuple[CollectiveCounts, ...]]:
        """Return whether a collective is unfinished on gloo, and the sequences, unfinished ones first."""
        if self._host != self._listed and now >= self._next_listing:
            self._list_entries(now)
        entries = self._entries if self._host == self._listed else {}
        sequences, waiting = [], False
        for group in self._groups():
            if not group.issued and group.device_id not in self._device:
                sequences.append(group.sequence(0, 0, 0))
            elif group.device_id is None:
                if counts := entries.get(group.name):
                    waiting |= counts.queued > counts.finished
                    sequences.append(group.sequence(*counts))
            elif counts := self._device.get(group.device_id):
                sequences += _on_device(group, counts)
        sequences.sort(key=lambda each: (each.queued == each.finished, -each.queued))
        return waiting, tuple(sequences[:_MAX_SEQUENCES])

    def _finished(self) -> list[dict[int, int]]:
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
    """List the groups of `torch.distributed.distributed_c10d._world`, or none if it is not as we know it."""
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


def _counts(dump: Callable[[bool, bool], bytes] | None) -> dict[int, Counts]:
    try:
        statuses = json.loads(dump(False, False))["pg_status"] if dump else {}
        return {
            int(key): Counts(
                *(max(0, int(status[f"last_{what}_collective"])) for what in ("enqueued", "started", "completed"))
            )
            for key, status in statuses.items()
        }
    except Exception:
        return {}


def _on_device(group: GroupBackend, counts: Counts) -> Iterator[CollectiveCounts]:
    """Sends and receives are numbered apart, but written to the same counts."""
    if counts.queued == counts.finished:
        yield group.sequence(group.issued, group.issued, group.issued)
    elif counts.queued == group.issued:
        finished = min(counts.finished, group.issued - 1)
        yield group.sequence(group.issued, max(finished, min(counts.started, group.issued)), finished)


def _by_group(entries: list[Mapping[str, Any]]) -> dict[str, Counts]:
    """The entries come oldest first. A group that was destroyed may have left its name to a newer one."""
    newest = {entry["process_group"][0]: entry for entry in entries if not entry["is_p2p"]}
    finished = {name: entry["collective_seq_id"] for name, entry in newest.items()}
    for entry in entries:
        name = entry["process_group"][0]
        if not (entry["retired"] or entry["is_p2p"]) and entry["pg_id"] == newest[name]["pg_id"]:
            finished[name] = min(finished[name], entry["collective_seq_id"] - 1)
    return {
        name: Counts(entry["collective_seq_id"], entry["collective_seq_id"], finished[name])
        for name, entry in newest.items()
    }


_WITH_TIMEOUT = ("_new_process_group_helper", "_set_pg_timeout", "set_timeout", "monitored_barrier")


def watch_default_group(c10d: Any, on_group: Callable[[int, int], None]) -> None:
    """`on_group` is given this process's rank, and the group's size."""
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_note(*arguments: Any, **options: Any) -> Any:
        result = update(*arguments, **options)
        with contextlib.suppress(Exception):
            on_group(c10d._world.default_pg.rank(), c10d._world.default_pg.size())
        return result

    c10d._update_default_pg = update_and_note


def watch_timeouts(distributed: Any, on_timeout: Callable[[float], None]) -> None:
    """`on_timeout` is given the seconds of each that is not torch's default."""
    c10d = distributed.distributed_c10d

    def wrap(original: Function) -> Function:
        def call_and_note(*arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):
                given = inspect.signature(original).bind(*arguments, **options).arguments
                timeout = given.get("timeout")
                # A default is that very object, whereas a script's own may be equal to it.
                if timeout and not ("backend" in given and timeout is c10d._get_default_timeout(given["backend"])):
                    on_timeout(timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout))
            return original(*arguments, **options)

        return call_and_note

    for name in _WITH_TIMEOUT:
        is_exported = hasattr(c10d, name) and getattr(distributed, name, None) is getattr(c10d, name)
        replace(c10d, name, wrap)
        if is_exported:
            setattr(distributed, name, getattr(c10d, name))
