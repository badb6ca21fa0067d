"""Takes a rank's snapshots.

At a step boundary, the training's thread only packs the state and copies its tensors to a slot; on CUDA it only queues
the copies. The writer's thread then waits for the device, checksums and seals the slot, and sends the replica. It also
measures what that cost, from which the ranks agree on the interval between snapshots.

A snapshot that fails turns snapshots off with a warning, and training continues with checkpoints alone.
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
from typing import Any

import torch
import torch.distributed as dist

from trainer_sidecar.checkpoint.memory import planning, shards
from trainer_sidecar.checkpoint.memory.collectives import CollectiveCounter, is_collective_error
from trainer_sidecar.checkpoint.memory.planning import SnapshotCost, SnapshotPlacement
from trainer_sidecar.checkpoint.memory.replication import ReplicaSender
from trainer_sidecar.checkpoint.memory.shards import ShardPacker, SnapshotShard, TensorLocation
from trainer_sidecar.checkpoint.state_dicts import Stateful, accelerator_of
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import describe
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.snapshot_memory import ShmStore, SnapshotTooLargeError
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, Slot, SnapshotId, SnapshotsFreedError
from trainer_sidecar.telemetry import cuda

_COST_SAMPLES = 5
_WARM_UP_SAMPLES = 3  # the first two snapshots each use a new slot, so they set the interval only if they cost much
_MAX_WARM_UP_DELAY = 0.5  # in steps
_QUICK_ALLOCATION_BYTES = 64 << 20  # training doesn't wait for a larger slot to be allocated
_MIN_IDLE_WAIT_SECONDS = 0.25
_JOIN_SECONDS = 1.0
_POLL_SECONDS = 0.1  # between checks of whether the supervisor has freed the slots
_SNAPSHOTS_BEFORE_PEER_WARNING = 3  # a peer that has merely crashed ends the attempt sooner than this

_MAX_DEFERRED_BYTES = 1 << 20  # with more state than this on the host, the step waits for the device anyway
_HOST_REGISTER_PORTABLE = 1

_NO_ROOM_ADVICE = "Give the trainer more memory in resources.requests, or set checkpoint.snapshots.memoryLimit"
_UNMATCHED = "A state_dict failed between its collective calls, so the ranks must restart, and will take no snapshots"
_NOT_PINNED = (
    "CUDA can't pin the snapshots' memory ({}), so they are slower and rarer. Check the limit on locked memory"
)


class SnapshotWriter:
    """Takes this rank's shards of `state`, and receives a peer's replicas. Creating one is a collective call.

    After `close`, another can be made over the same `shm`, from a new placement. `warn` takes an event's reason and
    message. The messages name no rank, so that any number of ranks make one event.
    """

    def __init__(
        self,
        control_group: ControlGroup,
        shm: ShmStore,
        placement: SnapshotPlacement,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
    ) -> None:
        self._rank, self._size = control_group.rank, control_group.size
        self._shm, self._state, self._warn = shm, state, warn
        self._packer = ShardPacker(state, placement.replicated)
        self._collectives = CollectiveCounter(control_group)
        self._receiver = placement.receiver
        self._sender = ReplicaSender(placement.peer) if placement.peer else None
        shm.holds_replica = self._receiver is not None
        self._slots = shm.own_slots()
        self._views: dict[Path, tuple[object, list[torch.Tensor]]] = {}  # by slot: a layout, and the tensors over it
        self._is_pinned = self._is_freed = False
        self._next_poll_at = 0.0
        # If this is true on any rank, no rank may call a `state_dict` for a snapshot.
        self.is_off = control_group.gather_broadcast(lambda: shm.is_off, any) if self._size > 1 else shm.is_off
        self.newest_step = max((copy.header.snapshot_id.step for copy in shm.copies()), default=0)  # ever held
        self._costs: deque[SnapshotCost] = deque(maxlen=_COST_SAMPLES)
        self._interval = 1
        self._failure: Exception | None = None  # set by either thread
        self._is_disabled = False
        self._must_check_plain_data = self._sender is not None
        self._snapshots_since_peer_loss: int | None = None
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._is_idle = threading.Event()
        self._is_idle.set()
        self._thread = threading.Thread(target=self._run_tasks, name="rtj-snapshots", daemon=True)
        self._thread.start()
        if self.is_off:
            self.free_memory()
            self._is_idle.wait(_JOIN_SECONDS)
        elif self._receiver:
            self._receiver.start(shm.replica_slots())

    @property
    def affordable_interval(self) -> int:
        """The steps between snapshots that this rank can afford, or `NEVER`.

        Reading it also notices when the supervisor has freed the slots, and then calls `free_memory`.
        """
        if not self._is_freed and time.monotonic() >= self._next_poll_at:
            self._next_poll_at = time.monotonic() + _POLL_SECONDS
            if self._shm.is_freed:
                self.free_memory()
        return planning.NEVER if self._is_disabled else self._interval

    def free_memory(self) -> None:
        """Delete this rank's slots, and take no more snapshots."""
        if not self._is_freed:
            self._is_freed = True
            self._disable(SnapshotsFreedError())
            self._submit(self._delete_slots)

    def take(
        self, fencing_token: int, step: int, step_seconds: float, progress: Callable[[], Mapping[str, Any]]
    ) -> None:
        """Take a snapshot, unless the last one is still under way after `step_seconds` more.

        All ranks must call this at the same steps, even ranks that will drop the shard, since a `state_dict` may make
        collective calls. It raises only if such calls have failed, or no longer match those of other ranks.
        """
        began = time.perf_counter()
        if (shard := self._pack(step, progress)) is None:
            return
        pack_seconds = time.perf_counter() - began
        try:
            if self._failure:
                raise self._failure
            if self._is_idle.wait(max(step_seconds, _MIN_IDLE_WAIT_SECONDS)) and self._ensure_room(shard.length):
                snapshot_id = SnapshotId(fencing_token, step, self._size, shard.is_sharded)
                self._copy_to_slot(shard, snapshot_id, pack_seconds, max(step_seconds, 1e-6))
        except Exception as error:
            self._disable(error)
        if self._snapshots_since_peer_loss is not None:
            self._snapshots_since_peer_loss += 1
            if self._snapshots_since_peer_loss == _SNAPSHOTS_BEFORE_PEER_WARNING:
                message = "Snapshots don't reach their peers, so the loss of a pod falls back to the newest checkpoint"
                self._warn("SnapshotsNotShared", message)

    def close(self, is_needed: bool, has_failed: bool) -> bool:
        """End the threads, close the connections and unmap the slots, whose files stay if `is_needed`.

        The newest shard is sealed and sent first, if that is quick. A restart waits for a rank that `has_failed`, so
        that rank doesn't wait for its device, and its slots stay pinned.

        Return whether the threads have ended. One may be stuck on the device, and could still write to a slot.
        """
        self._tasks.put(None)
        self._thread.join(_JOIN_SECONDS)
        self._close_connections()
        timeout = 0.1 if has_failed else _JOIN_SECONDS
        self._thread.join(timeout)  # it may have been blocked in sending
        has_ended = not self._thread.is_alive()
        if has_ended:
            if not has_failed:
                unpin_slots(self._slots.slots)
            self._views.clear()
            for slot in self._slots.slots:
                slot.unmap()
        receiver_has_ended = self._receiver is None or self._receiver.join(timeout)
        if not is_needed:
            self._shm.delete_slots()
        return has_ended and receiver_has_ended

    # In the training's thread.

    def _pack(self, step: int, progress: Callable[[], Mapping[str, Any]]) -> SnapshotShard | None:
        self._collectives.begin(step)
        try:
            try:
                return self._packer.pack(progress())
            finally:
                self._collectives.end()
        except Exception as error:
            if is_collective_error(error):
                raise
            is_matched = self._collectives.are_matched()
            self._disable(error)
            if not is_matched:
                self._shm.turn_off()
                raise RuntimeError(f"{_UNMATCHED}: {describe(error)}") from error
        return None

    def _ensure_room(self, length: int) -> bool:
        """Have the slots grow if they must, and return whether they are ready for this snapshot."""
        if self._slots.has_room(length):
            return True
        device = accelerator_of(self._state)
        # Not in this thread: CUDA would report a failure to pin at the training's next kernel.
        self._submit(lambda: self._grow_slots(length, device))
        if length > _QUICK_ALLOCATION_BYTES or not self._is_idle.wait(_JOIN_SECONDS):
            return False
        if self._failure:
            raise self._failure
        return True

    def _copy_to_slot(
        self, shard: SnapshotShard, snapshot_id: SnapshotId, pack_seconds: float, step_seconds: float
    ) -> None:
        """Copy the tensors, or queue their copies, and leave the rest to the writer's thread."""
        began, slot = time.perf_counter(), self._slots.older
        with contextlib.ExitStack() as until_queued:
            until_queued.enter_context(snapshot_slots.locked(slot.path))
            transfer = SlotTransfer(slot, self._views_over(slot, shard.locations), shard.sources)
            lock = until_queued.pop_all()
        shard = shard._replace(sources=[])  # the script may want their memory back
        copy_seconds = time.perf_counter() - began

        def seal_and_send() -> None:
            with lock:
                if (device_seconds := transfer.finish()) is None:
                    return
                began, cpu_began = time.perf_counter(), time.thread_time()
                shard.write_pickles(body := slot.body[: shard.length])
                header = ShardHeader(snapshot_id, self._rank, shard.split, shard.length, zlib.crc32(body))
                self._slots.commit(header)
                self.newest_step = snapshot_id.step
                self._send_replica(header, body)
                latency, cpu_seconds = time.perf_counter() - began, time.thread_time() - cpu_began
                # On a GPU, the host's wait for the device is no cost of the copy. On CPUs, this thread's work is one.
                delay = pack_seconds + (device_seconds if transfer.is_queued else copy_seconds + cpu_seconds)
                self._update_interval(SnapshotCost(delay / step_seconds, latency / step_seconds))
                if self._must_check_plain_data:
                    self._must_check_plain_data = False
                    self._warn_unless_plain_data(body[shard.split :])

        self._submit(seal_and_send)

    def _views_over(self, slot: Slot, blocks: list[tuple[int, list[TensorLocation]]]) -> list[torch.Tensor]:
        cached = self._views.get(slot.path)
        if cached is None or cached[0] != blocks:
            views = [shards.view_tensor(slot.body[start:], each) for start, locations in blocks for each in locations]
            cached = self._views[slot.path] = blocks, views
        return cached[1]

    def _disable(self, error: Exception) -> None:
        """Take no more snapshots, and warn once, unless the supervisor has."""
        self._failure = error.with_traceback(None)
        was_disabled, self._is_disabled = self._is_disabled, True
        if not (was_disabled or isinstance(error, SnapshotsFreedError)):
            is_full = isinstance(error, SnapshotTooLargeError)
            why = f"don't fit in memory: {error}. {_NO_ROOM_ADVICE}" if is_full else f"failed: {describe(error)}"
            self._warn("SnapshotsOff", f"Snapshots {why}. A fault now falls back to the newest checkpoint")

    def _submit(self, task: Callable[[], None]) -> None:
        self._is_idle.clear()
        self._tasks.put(task)

    def _close_connections(self) -> None:
        for end in (self._receiver, self._sender):
            if end:
                end.close()

    # In the writer's thread.

    def _run_tasks(self) -> None:
        cuda.allow_calls_during_captures()
        while task := self._next_task():
            try:
                task()
            except Exception as error:
                self._failure = error.with_traceback(None)  # whose frames would keep a slot mapped
            self._is_idle.set()

    def _next_task(self) -> Callable[[], None] | None:
        """Wait for a task. Meanwhile unpin slots that the supervisor frees: their pages stay while they are pinned."""
        while self._is_pinned:
            with contextlib.suppress(queue.Empty):
                return self._tasks.get(timeout=_POLL_SECONDS)
            if self._shm.is_freed:
                self._is_pinned = False
                with contextlib.suppress(RuntimeError):  # the training will notice a broken device
                    unpin_slots(self._slots.slots)
        return self._tasks.get()

    def _grow_slots(self, length: int, device: torch.device | None) -> None:
        self._views.clear()
        unpin_slots(self._slots.slots)
        self._slots.make_room(length)
        if device and device.type == "cuda":
            self._is_pinned = True
            if refusal := pin_slots(self._slots.slots, device):
                self._warn("SnapshotsNotPinned", _NOT_PINNED.format(refusal))

    def _delete_slots(self) -> None:
        self._close_connections()
        unpin_slots(self._slots.slots)
        self._is_pinned, self._sender = False, None
        self._shm.delete_slots()

    def _send_replica(self, header: ShardHeader, body: memoryview) -> None:
        if sender := self._sender:
            try:
                sender.send(header, body)
            except OSError:
                sender.close()
                self._sender, self._snapshots_since_peer_loss = None, 0

    def _update_interval(self, newest: SnapshotCost) -> None:
        self._costs.append(newest)
        cost = planning.estimate_cost(self._costs)
        is_warming_up = len(self._costs) < _WARM_UP_SAMPLES and cost.delay < _MAX_WARM_UP_DELAY
        self._interval = 1 if is_warming_up else planning.interval_steps(cost, self._shm.config.overhead)

    def _warn_unless_plain_data(self, own_section: memoryview) -> None:
        """Warn now if no other pod could load this shard, so that the user need not lose a node to find out."""
        with contextlib.suppress(safe_pickle.UnsafePickleError):  # a user's class may have wanted its real tensors
            try:
                packed = shards.read_contents(own_section).packed
                shards.check_is_plain_data(packed, lambda _: torch.empty(0, device="cpu"))
            except safe_pickle.NotPlainDataError as error:
                outcome = "The loss of a pod falls back to the newest checkpoint, since peers keep only plain data"
                self._warn("SnapshotsNotShared", f"{outcome}: {error}. {safe_pickle.SAFE_GLOBALS_ADVICE}")


class SlotTransfer:
    """Copies `sources` to `destinations`, which are views of `slot`, and unseals the slot before the first of them.

    On CUDA the copies are only queued, on the training's stream: behind the step that made the state, and ahead of the
    step that changes it. A stream of their own would be faster, but would tear the state in any update that no hook
    announces, as in a CUDA graph.

    The unsealing is queued too, so the slot's old shard stays whole until the device gets to the copies, which may be
    steps later. Until then it may be the only step that a slower rank also has. Tensors on the host must wait as long,
    so they are cloned now and copied in `finish`.
    """

    def __init__(self, slot: Slot, destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        devices = {source.device for source in sources if source.is_cuda}
        self.is_queued = bool(devices)
        self._deferred: list[tuple[torch.Tensor, torch.Tensor]] = []
        streams = [torch.cuda.current_stream(device) for device in devices]
        begins = [stream.record_event(_event()) for stream in streams]
        is_in_order = (
            len(devices) == 1 and sum(each.nbytes for each in sources if not each.is_cuda) <= _MAX_DEFERRED_BYTES
        )
        with torch.no_grad():
            if is_in_order:
                head = torch.frombuffer(slot.head, dtype=torch.uint8)
                head.copy_(torch.zeros_like(head, device=streams[0].device), non_blocking=True)
            else:
                slot.unseal()
            for destination, source in zip(destinations, sources, strict=True):
                if is_in_order and not source.is_cuda:
                    self._deferred.append((destination, source.clone()))
                else:
                    destination.copy_(source, non_blocking=source.is_cuda)
        self._spans = [(begin, stream.record_event(_event())) for begin, stream in zip(begins, streams, strict=True)]

    def finish(self) -> float | None:
        """Wait for the copies, and return the device's seconds, or None if an aborted collective may have torn them."""
        for _, end in self._spans:
            end.synchronize()
        if self._spans and _has_communicator_error():
            return None
        for destination, source in self._deferred:
            destination.copy_(source)
        return max((float(begin.elapsed_time(end)) / 1000 for begin, end in self._spans), default=0.0)


# The pinned slots and their devices, by address. This also keeps them mapped, as they must be while they are pinned.
_pinned: dict[int, tuple[memoryview, torch.device]] = {}


def pin_slots(slots: Sequence[Slot], device: torch.device) -> str | None:
    """Pin the slots' pages, or return why CUDA won't. A copy to pageable memory is slower, and blocks the host."""
    with torch.cuda.device(device):  # or this thread would make a context on the first GPU
        for slot in slots:
            with snapshot_slots.locked(slot.path):
                if error := int(
                    _runtime().cudaHostRegister(_address_of(slot), len(slot.whole), _HOST_REGISTER_PORTABLE)
                ):
                    return f"error {error}"
            _pinned[_address_of(slot)] = slot.whole, device
    return None


def unpin_slots(slots: Sequence[Slot]) -> None:
    """Unpin those of `slots` that are pinned. This waits for the device."""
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
