"""Resuming from a snapshot, on all ranks together. Pieces travel only on the job's own process group."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from trainer_sidecar.checkpoint import inventory, loading, state_dicts
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.checkpoint.loading import load_state_dicts
from trainer_sidecar.checkpoint.memory import flush, planning, shards
from trainer_sidecar.checkpoint.memory.planning import RestorePlan, ShardSource
from trainer_sidecar.checkpoint.memory.shards import ShardContents, TensorLocation
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Prepare, Restored
from trainer_sidecar.checkpoint.state_dicts import PickleLoader, Stateful
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import RestoreError
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.snapshot_memory import ShmStore, is_own_copy
from trainer_sidecar.protocol.snapshot_slots import ShardCopy

Sample = tuple[list[int], dict[str, bytes]]  # of a piece: its checksums, and at another size its own weights' digests


def restore_snapshot(
    control_group: ControlGroup,
    home: ShmStore,
    choice: CheckpointSelector,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    prepare: Prepare = lambda progress, entries: (),
) -> Restored | None:
    """Load `state`, or leave it untouched and return None if a checkpoint is the newest that is whole."""
    recalling = _Recalling(control_group, home, choice, state, warn, prepare)
    plan = recalling.find()
    if home.local_rank == 0:
        home.invalidate_all_except(plan.snapshot_id if plan else None)
    if plan is None:
        return None
    progress = recalling.load(plan, before_loading)
    is_stored = any(flush.is_stored(source.copy) for source in plan.sources)
    path = choice.folder.snapshots_path if is_stored else home.path
    return Restored(path, plan.snapshot_id.step, plan.snapshot_id.world_size, progress, recalling.stored_step)


class _Recalling:
    def __init__(
        self,
        control_group: ControlGroup,
        home: ShmStore,
        choice: CheckpointSelector,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
        prepare: Prepare,
    ) -> None:
        self._control_group, self._home, self._choice, self._warn = control_group, home, choice, warn
        self._state = {name: state_dicts.unwrap_to_shards(holder) for name, holder in state.items()}
        self._prepare = prepare
        self._uncast: Sequence[Any] = ()
        self._pods: list[str] = []  # these two on rank 0
        self._copies: dict[str, list[ShardCopy]] = {}
        self._bodies: dict[int, memoryview] = {}  # the pieces that this rank serves
        self._own = memoryview(b"")
        self._load: PickleLoader = safe_pickle.load_plain_data
        self._contents: ShardContents
        self._destinations: dict[str, torch.Tensor] = {}
        self.stored_step = 0

    def find(self) -> RestorePlan | None:
        home, control_group = self._home, self._control_group
        plan, self.stored_step = control_group.gather_broadcast(
            lambda: (home.order.folder, [] if home.local_rank else home.copies()), self._survey
        )
        while plan and (damaged := control_group.gather_broadcast(partial(self._open, plan), _joined)):
            plan, _ = control_group.gather_broadcast(lambda: None, lambda _: self._choose(without=damaged))
        if plan is None:
            return None
        if control_group.rank == 0 and (
            copy := next((copy for _, copy in plan.sources if flush.is_stored(copy)), None)
        ):
            with contextlib.suppress(OSError):  # a volume that can't be written can still be resumed from
                flush.count_restore(self._choice.folder, copy)
        self._deliver_own_sections(plan)
        if problem := control_group.gather_broadcast(partial(self._examine, plan), partial(self._judge, plan)):
            self._warn("SnapshotSkipped", f"The snapshot of step {plan.snapshot_id.step} {problem}")
            return None
        return plan

    def load(self, plan: RestorePlan, before_loading: Callable[[Mapping[str, Any]], None]) -> Mapping[str, Any]:
        contents = self._contents
        before_loading(contents.progress)
        missing = set(contents.shared)
        self._fill(self._own, contents.spots)
        for piece, source in enumerate(plan.sources):
            if source.copy.header.split:
                section = self._shared_section(piece, source)
                spots = shards.read_locations(section)
                self._fill(section, {key: spot for key, spot in spots.items() if key in missing})
                missing -= spots.keys()

        def finish() -> None:
            if missing:
                raise ValueError(f"no rank's snapshot has {min(missing)}")
            try:
                load_state_dicts(self._state, contents.entries, self._destinations, "memory", self._load, self._uncast)
            except RestoreError as error:  # a restart will turn to storage
                raise ValueError(str(error)) from error
            for name, groups in contents.settings.items():
                optimizer: Any = self._state[name]
                for group, settings in zip(optimizer.param_groups, groups, strict=True):
                    group.update(settings)

        self._control_group.gather_broadcast(finish, self._choice.pin)
        return contents.progress

    def _shared_section(self, piece: int, source: ShardSource) -> memoryview:
        """A collective call. Where all ranks are in one pod, each reads the file itself."""
        body, length = self._bodies.get(piece), source.copy.header.split
        if self._home.local_world_size == self._control_group.size:
            return (body or self._map_body(source.copy))[:length]
        section = body[:length] if body else memoryview(bytearray(length))
        self._control_group.broadcast(section, source.server)
        return section

    def _open_body(self, copy: ShardCopy) -> memoryview | None:
        if flush.is_stored(copy):
            return flush.open_body(self._choice.folder, copy)
        return snapshot_slots.open_body(self._home.path, copy)

    def _map_body(self, copy: ShardCopy) -> memoryview:
        if flush.is_stored(copy):
            return flush.map_body(self._choice.folder, copy)
        return snapshot_slots.map_body(self._home.path, copy)

    def _survey(self, reports: Sequence[tuple[str, list[ShardCopy]]]) -> tuple[RestorePlan | None, int]:
        self._pods = [pod for pod, _ in reports]
        self._copies = {pod: copies for pod, copies in reports if copies}
        self._copies[planning.STORAGE] = flush.copies_in(self._choice.folder)
        return self._choose()

    def _choose(self, without: Sequence[ShardSource] = ()) -> tuple[RestorePlan | None, int]:
        for server, copy in without:
            self._copies[planning.STORAGE if flush.is_stored(copy) else self._pods[server]].remove(copy)
            self._warn("SnapshotSkipped", f"A copy of step {copy.header.snapshot_id.step} does not match its checksum")
        head, newest = self._choice.scan()
        saved = (newest.fencing_token, newest.step) if newest else (0, 0)
        return planning.choose_snapshot(self._copies, self._pods, saved, head), saved[1]

    def _open(self, plan: RestorePlan) -> list[ShardSource]:
        """Return the damaged ones."""
        served = {
            piece: source for piece, source in enumerate(plan.sources) if source.server == self._control_group.rank
        }
        opened = {piece: self._open_body(source.copy) for piece, source in served.items()}
        self._bodies = {piece: body for piece, body in opened.items() if body}
        return [source for piece, source in served.items() if piece not in self._bodies]

    def _deliver_own_sections(self, plan: RestorePlan) -> None:
        """All ranks go through the deliveries in one order, so none waits for another that waits for it."""
        control_group = self._control_group
        for rank in range(control_group.size):
            piece = rank % plan.snapshot_id.world_size
            server, copy = plan.sources[piece]
            header = copy.header
            if server == control_group.rank == rank:
                self._own = self._bodies[piece][header.split :]
                if is_own_copy(copy):
                    self._load = state_dicts.load_trusted
            elif server == control_group.rank:
                control_group.send_bytes(self._bodies[piece][header.split :], rank)
            elif rank == control_group.rank:
                self._own = control_group.receive_bytes(header.length - header.split, server)

    def _examine(self, plan: RestorePlan) -> tuple[str | None, list[Sample]]:
        """A rank answers for its own piece, and for those that it serves of ranks that are gone."""
        if problem := self._problem():
            return problem, []
        size = self._control_group.size
        weights = inventory.WeightFilter(self._state) if plan.snapshot_id.world_size != size else None
        samples = [_sample(self._own, self._contents, weights)]
        for piece, body in self._bodies.items():
            if piece >= size:
                copy = plan.sources[piece].copy
                own = body[copy.header.split :]
                try:
                    contents = shards.read_contents(
                        own, state_dicts.load_trusted if is_own_copy(copy) else safe_pickle.load_plain_data
                    )
                except safe_pickle.UnsafePickleError as error:
                    return f"is not used: {error}", []
                samples.append(_sample(own, contents, weights))
        return None, samples

    def _judge(self, plan: RestorePlan, reports: Sequence[tuple[str | None, list[Sample]]]) -> str | None:
        if problem := next((problem for problem, _ in reports if problem), None):
            return problem
        first, *others = [sample for _, samples in reports for sample in samples]
        for _, digests in others:
            if differing := digests.items() ^ first[1].items():
                source = f"the snapshot of step {plan.snapshot_id.step}"
                raise inventory.resize_error(
                    source, min(differing)[0], plan.snapshot_id.world_size, self._control_group.size
                )
        if any(sums != first[0] for sums, _ in others):
            return "is not used: it has one copy of what DDP should keep equal, and the ranks' copies differed"
        return None

    def _problem(self) -> str | None:
        """Whatever would keep the snapshot from loading is found here, while storage can still take over."""
        try:
            self._contents = shards.read_contents(self._own, self._load)
            if misfit := self._misfit():
                return f"does not fit this run: {misfit}"
            if self._load is safe_pickle.load_plain_data:
                shards.check_is_plain_data(self._contents.entries, self._destinations.__getitem__)
        except safe_pickle.NotPlainDataError as error:
            return (
                f"is not used, since another pod may send only plain data: {error}. {safe_pickle.SAFE_GLOBALS_ADVICE}"
            )
        except safe_pickle.UnsafePickleError as error:
            return f"is not used: {error}"
        return None

    def _misfit(self) -> str | None:
        contents = self._contents
        try:
            self._uncast = self._prepare(contents.progress, contents.entries)
            loading.check_fit(self._state, contents.entries)
            accelerator = state_dicts.accelerator_of(self._state)
            self._destinations = loading.allocate_destinations(self._state, contents.entries, accelerator)
        except RestoreError as error:
            return str(error)
        shapes = {key: tuple(local_part(self._destinations[key]).shape) for key in contents.spots}
        moved = loading.first_resharded_tensor(contents.entries, self._destinations) or next(
            (key for key, spot in contents.spots.items() if shapes[key] != spot[2]), None
        )
        if not moved:
            flats = {name: each for name, each in self._state.items() if isinstance(each, state_dicts.FlatShards)}
            moved = next((name for name, each in flats.items() if not each.fits(contents.entries[name])), None)
        return moved and f"{moved} is sharded otherwise"

    def _fill(self, section: memoryview, spots: Mapping[str, TensorLocation]) -> None:
        with torch.no_grad():
            for key, spot in spots.items():
                local_part(self._destinations[key]).copy_(shards.view_tensor(section, spot))


def _sample(own: memoryview, contents: ShardContents, weights: inventory.WeightFilter | None) -> Sample:
    digests = {}
    for name, record in weights.weights_in(contents.entries) if weights else ():
        if spot := contents.spots.get(record["key"]):
            offset, dtype, shape = spot
            digests[name] = hashlib.sha256(own[offset : offset + torch.Size(shape).numel() * dtype.itemsize]).digest()
    return contents.checksums, digests


def _joined(lists: list[list[ShardSource]]) -> list[ShardSource]:
    return [source for each in lists for source in each]
