"""Copying tensors to a slot, in order with the training's own work on their device.

Taking a rank's snapshots. Between steps it only copies; a thread sums, seals and sends.
"""

from __future__ import annotations

import contextlib
import ctypes
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from trainer_sidecar.checkpoint.memory import collectives, planning, shards
from trainer_sidecar.checkpoint.memory.collectives import CollectiveCounter
from trainer_sidecar.checkpoint.memory.planning import SnapshotPlacement
from trainer_sidecar.checkpoint.memory.replication import ReplicaSender
from trainer_sidecar.checkpoint.memory.shards import ShardPacker, SnapshotShard, TensorLocation
from trainer_sidecar.checkpoint.state_dicts import Stateful, accelerator_of
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import describe
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.snapshot_memory import ShmStore, SnapshotTooLargeError
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, Slot, SnapshotId
from trainer_sidecar.telemetry import cuda

_PORTABLE = 1
_HELD_BACK_BYTES = 1 << 20  # with more state than this on the host, a step there waits for the device anyway

# By address, with each one's device. This also keeps them mapped, as they must be for as long as they are pinned.
_pinned: dict[int, tuple[memoryview, torch.device]] = {}


class SlotTransfer:
    """On CUDA the copies are only queued, behind the step that made the state and ahead of the one that changes it.

    A stream of their own would be faster, and would tear the state in any update that no hook announces.

    The slot's old piece stays whole until the device gets to the copies, which may be steps later. Until then, it may
    be the only step that a slower rank has too.
    """

    def __init__(self, slot: Slot, destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        devices = {source.device for source in sources if source.is_cuda}
        self.is_queued = bool(devices)
        self._held_back: list[tuple[torch.Tensor, torch.Tensor]] = []
        streams = [torch.cuda.current_stream(device) for device in devices]
        begins = [stream.record_event(_event()) for stream in streams]
        is_in_order = len(devices) == 1 and sum(each.nbytes for each in sources if not each.is_cuda) <= _HELD_BACK_BYTES
        with torch.no_grad():
            if is_in_order:
                head = torch.frombuffer(slot.head, dtype=torch.uint8)
                head.copy_(torch.zeros_like(head, device=streams[0].device), non_blocking=True)
            else:
                slot.unseal()
            if sources and all(source.is_cpu for source in sources):
                torch._foreach_copy_(destinations, sources)
            else:
                for destination, source in zip(destinations, sources, strict=True):
                    if is_in_order and not source.is_cuda:
                        self._held_back.append((destination, source.clone()))
                    else:
                        destination.copy_(source, non_blocking=source.is_cuda)
        self._spans = [(begin, stream.record_event(_event())) for begin, stream in zip(begins, streams, strict=True)]

    def finish(self) -> float | None:
        """Return the device's seconds, or None if the state may come from a collective that was aborted halfway."""
        for _, end in self._spans:
            end.synchronize()
        if self._spans and _has_communicator_error():
            return None
        for destination, source in self._held_back:
            destination.copy_(source)
        return max((float(begin.elapsed_time(end)) / 1000 for begin, end in self._spans), default=0.0)


def pin_slots(slots: Sequence[Slot], device: torch.device) -> str | None:
    """Lock the slots' pages, or say why CUDA won't. Into other pages, a copy is slower and blocks the host."""
    with torch.cuda.device(device):  # or this thread would make a context on the first GPU
        for slot in slots:
            with snapshot_slots.in_use(slot.path):
                if error := int(_runtime().cudaHostRegister(_address_of(slot), len(slot.whole), _PORTABLE)):
                    return f"error {error}"
            _pinned[_address_of(slot)] = slot.whole, device
    return None


def unpin_slots(slots: Sequence[Slot]) -> None:
    """It waits for the device."""
    for address in [_address_of(slot) for slot in slots if slot.whole]:
        if address in _pinned:
            with torch.cuda.device(_pinned[address][1]):
                _runtime().cudaHostUnregister(address)
            del _pinned[address]


def _address_of(slot: Slot) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(slot.whole))


def _runtime() -> Any:
    return torch.cuda.cudart()


def _event() -> Any:
    return torch.cuda.Event(enable_timing=True, blocking=True)


def _has_communicator_error() -> bool:
    for group in list(dist.distributed_c10d._world.pg_map):
        for device in (each for each in group._device_types if each.type == "cuda"):
            get_error = getattr(group._get_backend(device), "get_error", None)
            if get_error and int(get_error()):
                return True
    return False


_WARM_UP = 3  # the first two snapshots lay out a slot each, so they set the pace only if they cost much
_BEARABLE_STEPS = 0.5
_QUICK_BYTES = 64 << 20  # more memory than this takes long to get, so training does not wait for it
_MIN_IDLE_WAIT_SECONDS = 0.25
_LEAVE_SECONDS = 1.0
_POLL_SECONDS = 0.1  # between looks at whether the supervisor has freed the slots
_SURVIVED = 3  # snapshots after which a lost peer is not just a rank that crashed
_NO_ROOM_ADVICE = "Give the trainer more memory in resources.requests, or set checkpoint.snapshots.memoryLimit"
_UNMATCHED = "A state_dict failed between its collective calls, so the ranks must restart, and will take no snapshots"
_NOT_PINNED = (
    "CUDA can't pin the snapshots' memory ({}), so they are slower and rarer. Check the limit on locked memory"
)


class _Spent(NamedTuple):
    """The seconds of one thread."""

    wall: float
    cpu: float

    @staticmethod
    def so_far() -> _Spent:
        return _Spent(time.perf_counter(), time.thread_time())

    def minus(self, other: _Spent) -> _Spent:
        return _Spent(self.wall - other.wall, self.cpu - other.cpu)


class SnapshotWriter:
    """Creating one is a collective call.

    `warn` takes a reason and a message. They name no rank, so that any number of ranks make one event.
    """

    def __init__(
        self,
        control_group: ControlGroup,
        home: ShmStore,
        arrangement: SnapshotPlacement,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
    ) -> None:
        self._rank, self._size = control_group.rank, control_group.size
        self._home, self._state, self._warn = home, state, warn
        self._packer, self._inlet = ShardPacker(state, arrangement.sharing), arrangement.inlet
        self._outlet = ReplicaSender(arrangement.peer) if arrangement.peer else None
        self._collectives = CollectiveCounter(control_group)
        home.has_guest = self._inlet is not None
        self._pair = home.pair("own")
        self._is_pinned = self._has_given_back = False
        self._look_at = 0.0
        # No rank may then call a `state_dict` for a snapshot.
        self.is_off = (
            control_group.gather_broadcast(lambda: home.is_off, any) if control_group.size > 1 else home.is_off
        )
        self.newest_step = max((copy.header.snapshot_id.step for copy in home.copies()), default=0)  # that it has held
        self._views: dict[Path, tuple[object, list[torch.Tensor]]] = {}
        self._costs: deque[planning.SnapshotCost] = deque(maxlen=planning.COSTS_KEPT)
        self._pace = 1
        self.saves_share = 0.0  # of the training's time
        self._failure: Exception | None = None
        self._has_failed = False
        self._is_unchecked = self._outlet is not None
        self._since_peer_was_lost: int | None = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._thread = threading.Thread(target=self._work, name="rtj-snapshots", daemon=True)
        self._thread.start()
        if self.is_off:
            self.free_memory()
            self._is_idle.wait(_LEAVE_SECONDS)
        elif self._inlet:
            self._inlet.start(home.pair("guest"))

    @property
    def affordable_interval(self) -> int:
        """The steps between snapshots that this rank can afford."""
        if not self._has_given_back and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _POLL_SECONDS
            if self._home.is_freed:
                self.free_memory()
        return planning.NEVER if self._has_failed else self._pace

    def free_memory(self) -> None:
        """Free this rank's slots, and fill no more."""
        if not self._has_given_back:
            self._has_given_back = True
            self._give_up(snapshot_slots.SnapshotsFreedError())
            self._submit(self._free)

    def take(
        self, fencing_token: int, step: int, step_seconds: float, progress: Callable[[], Mapping[str, Any]]
    ) -> None:
        """Every rank takes the same steps' states, even to drop them: a `state_dict` may be a collective call.

        It raises only where such calls have failed or no longer match those of other ranks.
        """
        began = _Spent.so_far()
        if (piece := self._pack(step, progress)) is None:
            return
        packing = _Spent.so_far().minus(began)
        try:
            if self._failure:
                raise self._failure
            if self._is_idle.wait(max(step_seconds, _MIN_IDLE_WAIT_SECONDS)) and self._has_room_for(piece):
                snapshot_id = SnapshotId(fencing_token, step, self._size, piece.is_sharded)
                self._copy(piece, snapshot_id, packing, max(step_seconds, 1e-6))
        except Exception as error:
            self._give_up(error)
        if self._since_peer_was_lost is not None:
            self._since_peer_was_lost += 1
            if self._since_peer_was_lost == _SURVIVED:
                message = "Snapshots don't reach their peers, so the loss of a pod falls back to the newest checkpoint"
                self._warn("SnapshotsNotShared", message)

    def close(self, is_needed: bool, has_failed: bool) -> None:
        """The newest piece is sealed and sent first, if that is quick. A restart waits for a rank that has failed."""
        self._jobs.put(None)
        self._thread.join(_LEAVE_SECONDS)
        for end in (self._inlet, self._outlet):
            if end:
                end.close()
        if not (has_failed or self._thread.is_alive()):
            unpin_slots(self._pair.slots)
        if not is_needed:
            self._home.delete_slots()

    def _pack(self, step: int, progress: Callable[[], Mapping[str, Any]]) -> SnapshotShard | None:
        self._collectives.begin(step)
        try:
            try:
                return self._packer.pack(progress())
            finally:
                self._collectives.end()
        except Exception as error:
            if collectives.is_collective_error(error):
                raise
            is_matched = self._collectives.are_matched()
            self._give_up(error)
            if not is_matched:
                self._home.turn_off()
                raise RuntimeError(f"{_UNMATCHED}: {describe(error)}") from error
        return None

    def _free(self) -> None:
        for end in (self._inlet, self._outlet):
            if end:
                end.close()
        unpin_slots(self._pair.slots)
        self._is_pinned, self._outlet = False, None
        self._home.delete_slots()

    def _has_room_for(self, piece: SnapshotShard) -> bool:
        if self._pair.has_room(piece.length):
            return True
        length, device = piece.length, accelerator_of(self._state)

        def grow() -> None:
            self._views.clear()
            unpin_slots(self._pair.slots)
            self._pair.make_room(length)
            if device and device.type == "cuda":
                self._is_pinned = True
                if refusal := pin_slots(self._pair.slots, device):
                    self._warn("SnapshotsNotPinned", _NOT_PINNED.format(refusal))

        self._submit(grow)  # in the thread: CUDA would report a failure to lock pages at the training's next kernel
        if length > _QUICK_BYTES or not self._is_idle.wait(_LEAVE_SECONDS):
            return False
        if self._failure:
            raise self._failure
        return True

    def _copy(self, piece: SnapshotShard, snapshot_id: SnapshotId, packing: _Spent, step_seconds: float) -> None:
        began = _Spent.so_far().minus(packing)
        slot, split, length = self._pair.older, piece.split, piece.length
        with contextlib.ExitStack() as until_queued:
            until_queued.enter_context(snapshot_slots.in_use(slot.path))
            transfer = SlotTransfer(slot, self._views_of(slot, piece.spots), piece.sources)
            in_use = until_queued.pop_all()
        piece = piece._replace(sources=[])  # the script may want their memory back
        pause = _Spent.so_far().minus(began)

        def finish() -> None:
            if (device_seconds := transfer.finish()) is None:
                return
            began = _Spent.so_far()
            piece.write_pickles(body := slot.body[:length])
            header = ShardHeader(snapshot_id, self._rank, split, length, zlib.crc32(body))
            self._pair.commit(header)
            self.newest_step = snapshot_id.step
            self._send(header, body)
            flight = _Spent.so_far().minus(began)
            # On a GPU, the host's wait for the device is no cost of the copy. On CPUs, this thread's work is one.
            delay = packing.wall + device_seconds if transfer.is_queued else pause.wall + flight.cpu
            self._set_pace(planning.SnapshotCost(delay / step_seconds, flight.wall / step_seconds))
            if self._is_unchecked:
                self._is_unchecked = False
                self._warn_unless_data(body[split:])

        def finish_and_unlock() -> None:
            with in_use:
                finish()

        self._submit(finish_and_unlock)

    def _set_pace(self, newest: planning.SnapshotCost) -> None:
        self._costs.append(newest)
        cost, flight = planning.estimate_cost(self._costs)
        is_warming_up = len(self._costs) < _WARM_UP and cost < _BEARABLE_STEPS
        overhead = self._home.order.overhead
        self._pace = 1 if is_warming_up else planning.interval_steps(cost, flight, overhead)

    def _warn_unless_data(self, own_section: memoryview) -> None:
        """Once, so that the user need not lose a node to find out."""
        with contextlib.suppress(
            safe_pickle.UnsafePickleError
        ):  # a class of the user's may have wanted its real tensors
            try:
                shards.check_is_plain_data(
                    shards.read_contents(own_section).entries, lambda _: torch.empty(0, device="cpu")
                )
            except safe_pickle.NotPlainDataError as error:
                outcome = "The loss of a pod falls back to the newest checkpoint, since peers keep only plain data"
                self._warn("SnapshotsNotShared", f"{outcome}: {error}. {safe_pickle.SAFE_GLOBALS_ADVICE}")

    def _views_of(self, slot: Slot, runs: list[tuple[int, list[TensorLocation]]]) -> list[torch.Tensor]:
        known = self._views.get(slot.path)
        if known is None or known[0] != runs:
            views = [shards.view_tensor(slot.body[start:], spot) for start, spots in runs for spot in spots]
            known = self._views[slot.path] = runs, views
        return known[1]

    def _send(self, header: ShardHeader, body: memoryview) -> None:
        if outlet := self._outlet:
            try:
                outlet.send(header, body)
            except OSError:
                outlet.close()
                self._outlet, self._since_peer_was_lost = None, 0

    def _submit(self, job: Callable[[], None]) -> None:
        self._is_idle.clear()
        self._jobs.put(job)

    def _work(self) -> None:
        cuda.allow_calls_during_captures()
        while job := self._next_job():
            try:
                job()
            except Exception as error:
                self._failure = error
            self._is_idle.set()

    def _next_job(self) -> Callable[[], None] | None:
        """Pages that the supervisor has freed stay in memory while they are pinned, and a step may be long."""
        while self._is_pinned:
            with contextlib.suppress(queue.Empty):
                return self._jobs.get(timeout=_POLL_SECONDS)
            if self._home.is_freed:
                self._is_pinned = False
                with contextlib.suppress(RuntimeError):  # the training will hear of a broken device
                    unpin_slots(self._pair.slots)
        return self._jobs.get()

    def _give_up(self, error: Exception) -> None:
        self._failure = error.with_traceback(None)
        was_failed, self._has_failed = self._has_failed, True
        if not (was_failed or isinstance(error, snapshot_slots.SnapshotsFreedError)):
            is_full = isinstance(error, SnapshotTooLargeError)
            why = f"don't fit in memory: {error}. {_NO_ROOM_ADVICE}" if is_full else f"failed: {describe(error)}"
            self._warn("SnapshotsOff", f"Snapshots {why}. A fault now falls back to the newest checkpoint")
