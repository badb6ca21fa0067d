"""Taking a rank's snapshots. Between steps it only copies; a thread sums, seals and sends."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trainer_sidecar.checkpoint.errors import describe
from trainer_sidecar.checkpoint.packing import Stateful, accelerator_of
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.snapshots import collectives, freeing, pieces, plain, plans
from trainer_sidecar.snapshots.collectives import Collectives
from trainer_sidecar.snapshots.device import Transfer, pin, unpin
from trainer_sidecar.snapshots.home import Home, NoRoom
from trainer_sidecar.snapshots.meeting import Arrangement
from trainer_sidecar.snapshots.pieces import Packer, Piece, Spot
from trainer_sidecar.snapshots.ring import Outlet
from trainer_sidecar.snapshots.slots import Header, Moment, Slot
from trainer_sidecar.telemetry import cuda

_WARM_UP = 3  # the first two snapshots lay out a slot each, so they set the pace only if they cost much
_BEARABLE_STEPS = 0.5
_QUICK_BYTES = 64 << 20  # more memory than this takes long to get, so training does not wait for it
_LEAST_PATIENCE_SECONDS = 0.25
_LEAVE_SECONDS = 1.0
_LOOK_SECONDS = 0.1  # between looks at whether the supervisor has freed the slots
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


class Keeper:
    """Creating one is a collective call.

    `warn` takes a reason and a message. They name no rank, so that any number of ranks make one event.
    """

    def __init__(
        self,
        control_group: ControlGroup,
        home: Home,
        arrangement: Arrangement,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
    ) -> None:
        self._rank, self._size = control_group.rank, control_group.size
        self._home, self._state, self._warn = home, state, warn
        self._packer, self._inlet = Packer(state, arrangement.sharing), arrangement.inlet
        self._outlet = Outlet(arrangement.peer) if arrangement.peer else None
        self._collectives = Collectives(control_group)
        home.has_guest = self._inlet is not None
        self._pair = home.pair("own")
        self._is_pinned = self._has_given_back = False
        self._look_at = 0.0
        # No rank may then call a `state_dict` for a snapshot.
        self.is_off = (
            control_group.gather_broadcast(lambda: home.is_off, any) if control_group.size > 1 else home.is_off
        )
        self.newest_step = max((copy.header.moment.step for copy in home.copies()), default=0)  # that it has held
        self._views: dict[Path, tuple[object, list[torch.Tensor]]] = {}
        self._costs: deque[plans.Cost] = deque(maxlen=plans.COSTS_KEPT)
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
            self.give_back()
            self._is_idle.wait(_LEAVE_SECONDS)
        elif self._inlet:
            self._inlet.start(home.pair("guest"))

    @property
    def pace(self) -> int:
        """The steps between snapshots that this rank can afford."""
        if not self._has_given_back and time.monotonic() >= self._look_at:
            self._look_at = time.monotonic() + _LOOK_SECONDS
            if self._home.is_freed:
                self.give_back()
        return plans.NEVER if self._has_failed else self._pace

    def give_back(self) -> None:
        """Free this rank's slots, and fill no more."""
        if not self._has_given_back:
            self._has_given_back = True
            self._give_up(freeing.Freed())
            self._submit(self._free)

    def take(self, epoch: int, step: int, step_seconds: float, progress: Callable[[], Mapping[str, Any]]) -> None:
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
            if self._is_idle.wait(max(step_seconds, _LEAST_PATIENCE_SECONDS)) and self._has_room_for(piece):
                moment = Moment(epoch, step, self._size, piece.is_sharded)
                self._copy(piece, moment, packing, max(step_seconds, 1e-6))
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
            unpin(self._pair.slots)
        if not is_needed:
            self._home.vacate()

    def _pack(self, step: int, progress: Callable[[], Mapping[str, Any]]) -> Piece | None:
        self._collectives.begin(step)
        try:
            try:
                return self._packer.pack(progress())
            finally:
                self._collectives.end()
        except Exception as error:
            if collectives.is_of_a_collective(error):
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
        unpin(self._pair.slots)
        self._is_pinned, self._outlet = False, None
        self._home.vacate()

    def _has_room_for(self, piece: Piece) -> bool:
        if self._pair.has_room(piece.length):
            return True
        length, device = piece.length, accelerator_of(self._state)

        def grow() -> None:
            self._views.clear()
            unpin(self._pair.slots)
            self._pair.make_room(length)
            if device and device.type == "cuda":
                self._is_pinned = True
                if refusal := pin(self._pair.slots, device):
                    self._warn("SnapshotsNotPinned", _NOT_PINNED.format(refusal))

        self._submit(grow)  # in the thread: CUDA would report a failure to lock pages at the training's next kernel
        if length > _QUICK_BYTES or not self._is_idle.wait(_LEAVE_SECONDS):
            return False
        if self._failure:
            raise self._failure
        return True

    def _copy(self, piece: Piece, moment: Moment, packing: _Spent, step_seconds: float) -> None:
        began = _Spent.so_far().minus(packing)
        slot, split, length = self._pair.older, piece.split, piece.length
        with contextlib.ExitStack() as until_queued:
            until_queued.enter_context(freeing.in_use(slot.path))
            transfer = Transfer(slot, self._views_of(slot, piece.spots), piece.sources)
            in_use = until_queued.pop_all()
        piece = piece._replace(sources=[])  # the script may want their memory back
        pause = _Spent.so_far().minus(began)

        def finish() -> None:
            if (device_seconds := transfer.finish()) is None:
                return
            began = _Spent.so_far()
            piece.write_pickles(body := slot.body[:length])
            header = Header(moment, self._rank, split, length, zlib.crc32(body))
            self._pair.commit(header)
            self.newest_step = moment.step
            self._send(header, body)
            flight = _Spent.so_far().minus(began)
            # On a GPU, the host's wait for the device is no cost of the copy. On CPUs, this thread's work is one.
            delay = packing.wall + device_seconds if transfer.is_queued else pause.wall + flight.cpu
            self._set_pace(plans.Cost(delay / step_seconds, flight.wall / step_seconds))
            if self._is_unchecked:
                self._is_unchecked = False
                self._warn_unless_data(body[split:])

        def finish_and_unlock() -> None:
            with in_use:
                finish()

        self._submit(finish_and_unlock)

    def _set_pace(self, newest: plans.Cost) -> None:
        self._costs.append(newest)
        cost, flight = plans.usual(self._costs)
        is_warming_up = len(self._costs) < _WARM_UP and cost < _BEARABLE_STEPS
        overhead = self._home.order.overhead
        self._pace = 1 if is_warming_up else plans.pace(cost, flight, overhead)

    def _warn_unless_data(self, own_section: memoryview) -> None:
        """Once, so that the user need not lose a node to find out."""
        with contextlib.suppress(plain.Refused):  # a class of the user's may have wanted its real tensors
            try:
                pieces.check_is_data(pieces.read_contents(own_section).entries, lambda _: torch.empty(0, device="cpu"))
            except plain.NotData as error:
                outcome = "The loss of a pod falls back to the newest checkpoint, since peers keep only plain data"
                self._warn("SnapshotsNotShared", f"{outcome}: {error}. {plain.ADVICE}")

    def _views_of(self, slot: Slot, runs: list[tuple[int, list[Spot]]]) -> list[torch.Tensor]:
        known = self._views.get(slot.path)
        if known is None or known[0] != runs:
            views = [pieces.view(slot.body[start:], spot) for start, spots in runs for spot in spots]
            known = self._views[slot.path] = runs, views
        return known[1]

    def _send(self, header: Header, body: memoryview) -> None:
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
                return self._jobs.get(timeout=_LOOK_SECONDS)
            if self._home.is_freed:
                self._is_pinned = False
                with contextlib.suppress(RuntimeError):  # the training will hear of a broken device
                    unpin(self._pair.slots)
        return self._jobs.get()

    def _give_up(self, error: Exception) -> None:
        self._failure = error.with_traceback(None)
        was_failed, self._has_failed = self._has_failed, True
        if not (was_failed or isinstance(error, freeing.Freed)):
            is_full = isinstance(error, NoRoom)
            why = f"don't fit in memory: {error}. {_NO_ROOM_ADVICE}" if is_full else f"failed: {describe(error)}"
            self._warn("SnapshotsOff", f"Snapshots {why}. A fault now falls back to the newest checkpoint")
