"""Restores a snapshot on all ranks together, from the shards in their pods and in checkpoint storage.

Rank 0 chooses a snapshot and a source for each shard. The ranks that hold those verify them and send them where they
are needed, over the control group. Everything that could keep the snapshot from loading is checked before any tensor is
changed, so that the restore can still fall back to a checkpoint.

A shard that has been on the network is unpickled as plain data. Only one that a rank's own pod wrote may run code.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from trainer_sidecar.checkpoint import inventory, loading, state_dicts
from trainer_sidecar.checkpoint.dtensors import local_part
from trainer_sidecar.checkpoint.memory import flush, planning, shards
from trainer_sidecar.checkpoint.memory.planning import RestorePlan, ShardSource
from trainer_sidecar.checkpoint.memory.shards import ShardContents, TensorLocation
from trainer_sidecar.checkpoint.restoring import CheckpointSelector, Prepare, Restored
from trainer_sidecar.checkpoint.state_dicts import PickleLoader, Stateful
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.errors import RestoreError
from trainer_sidecar.protocol import snapshot_slots
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.protocol.snapshot_slots import ShardCopy

# What must be equal in all shards: the checksums of the replicated tensors and, if the world size changes, the digests
# of the weights in the own section.
_Digests = tuple[list[int], dict[str, bytes]]


def restore_snapshot(
    control_group: ControlGroup,
    shm: ShmStore,
    selector: CheckpointSelector,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    prepare: Prepare = lambda progress, packed: (),
    *,
    compare_weights: bool = True,
) -> Restored | None:
    """A collective call. Load `state` from the newest usable snapshot, and take the checkpoint folder over.

    Return None, with `state` untouched, if none is newer than the newest checkpoint. Either way, the pod's other
    snapshots are invalidated. The callbacks are as for `restoring.restore`. Without `compare_weights`, the world size
    may change even if ranks had weights of their own.
    """
    reader = _SnapshotReader(control_group, shm, selector, state, warn, prepare, compare_weights)
    plan = reader.find()
    if shm.local_rank == 0:
        shm.invalidate_all_except(plan.snapshot_id if plan else None)
    if plan is None:
        return None
    progress = reader.load(plan, before_loading)
    is_stored = any(flush.is_stored(source.copy) for source in plan.sources)
    path = selector.folder.snapshots_path if is_stored else shm.path
    return Restored(path, plan.snapshot_id.step, plan.snapshot_id.world_size, progress, reader.saved_step)


class _SnapshotReader:
    """One rank's part in a restore. `find` and `load` are collective calls."""

    def __init__(
        self,
        control_group: ControlGroup,
        shm: ShmStore,
        selector: CheckpointSelector,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
        prepare: Prepare,
        compare_weights: bool,
    ) -> None:
        self._group, self._shm, self._selector, self._warn = control_group, shm, selector, warn
        self._state = {name: state_dicts.unwrap_to_shards(stateful) for name, stateful in state.items()}
        self._prepare, self._compare_weights = prepare, compare_weights
        self._uncast_optimizers: Sequence[Any] = ()
        self._pods: list[str] = []  # on rank 0, by rank
        self._copies: dict[str, list[ShardCopy]] = {}  # on rank 0, by pod
        self._served: dict[int, memoryview] = {}  # the bodies that this rank reads, by the rank that made each
        self._own_section = memoryview(b"")
        self._unpickle: PickleLoader = safe_pickle.load_plain_data  # for the own section
        self._contents: ShardContents
        self._destinations: dict[str, torch.Tensor] = {}
        self.saved_step = 0  # of the newest checkpoint

    def find(self) -> RestorePlan | None:
        """Choose a snapshot, fetch this rank's own section of it, and check on all ranks that it can be loaded."""
        shm, group = self._shm, self._group
        plan, self.saved_step = group.gather_broadcast(
            lambda: (shm.config.folder, [] if shm.local_rank else shm.copies()), self._choose_first
        )
        while plan and (damaged := group.gather_broadcast(partial(self._open_served, plan), _concatenate)):
            plan, _ = group.gather_broadcast(lambda: None, lambda _: self._choose(without=damaged))
        if plan is None:
            return None
        if group.rank == 0 and (stored := next((copy for _, copy in plan.sources if flush.is_stored(copy)), None)):
            with contextlib.suppress(OSError):  # storage that can't be written can still be resumed from
                flush.count_restore(self._selector.folder, stored)
        self._exchange_own_sections(plan)
        if problem := group.gather_broadcast(partial(self._check_shards, plan), partial(self._compare_shards, plan)):
            self._warn("SnapshotSkipped", f"The snapshot of step {plan.snapshot_id.step} {problem}")
            return None
        return plan

    def load(self, plan: RestorePlan, before_loading: Callable[[Mapping[str, Any]], None]) -> Mapping[str, Any]:
        """Fill the tensors from the own section and from every rank's shared section, and return the progress."""
        contents = self._contents
        before_loading(contents.progress)
        missing = set(contents.shared_keys)
        self._fill_tensors(self._own_section, contents.locations)
        for shard, source in enumerate(plan.sources):
            if source.copy.header.split:
                section = self._fetch_shared_section(shard, source)
                locations = shards.read_locations(section)
                self._fill_tensors(section, {key: each for key, each in locations.items() if key in missing})
                missing -= locations.keys()

        def load_state_dicts() -> None:
            if missing:
                raise ValueError(f"no rank's snapshot has {min(missing)}")
            try:
                loading.load_state_dicts(
                    self._state, contents.packed, self._destinations, "memory", self._unpickle, self._uncast_optimizers
                )
            except RestoreError as error:  # not final, since a restart will fall back to a checkpoint
                raise ValueError(str(error)) from error
            for name, groups in contents.settings.items():
                optimizer: Any = self._state[name]
                for group, settings in zip(optimizer.param_groups, groups, strict=True):
                    group.update(settings)

        self._group.gather_broadcast(load_state_dicts, self._selector.pin)
        return contents.progress

    # Choosing, on rank 0. Both return the plan and the newest checkpoint's step.

    def _choose_first(self, reports: Sequence[tuple[str, list[ShardCopy]]]) -> tuple[RestorePlan | None, int]:
        self._pods = [pod for pod, _ in reports]
        self._copies = {pod: copies for pod, copies in reports if copies}
        self._copies[planning.STORAGE] = flush.stored_copies(self._selector.folder)
        return self._choose()

    def _choose(self, without: Sequence[ShardSource] = ()) -> tuple[RestorePlan | None, int]:
        for server, copy in without:
            self._copies[planning.STORAGE if flush.is_stored(copy) else self._pods[server]].remove(copy)
            self._warn("SnapshotSkipped", f"A copy of step {copy.header.snapshot_id.step} does not match its checksum")
        head, newest = self._selector.scan()
        saved = (newest.fencing_token, newest.step) if newest else (0, 0)
        return planning.choose_snapshot(self._copies, self._pods, saved, head), saved[1]

    # Fetching.

    def _open_served(self, plan: RestorePlan) -> list[ShardSource]:
        """Open and verify the shards that this rank serves, and return the damaged ones."""
        served = {shard: source for shard, source in enumerate(plan.sources) if source.server == self._group.rank}
        opened = {shard: self._open_verified(source.copy) for shard, source in served.items()}
        self._served = {shard: body for shard, body in opened.items() if body}
        return [source for shard, source in served.items() if shard not in self._served]

    def _open_verified(self, copy: ShardCopy) -> memoryview | None:
        if flush.is_stored(copy):
            return flush.open_body(self._selector.folder, copy)
        return snapshot_slots.open_for_restore(self._shm.path, copy)

    def _open_unverified(self, copy: ShardCopy) -> memoryview:
        if flush.is_stored(copy):
            return flush.map_body(self._selector.folder, copy)
        return snapshot_slots.map_body(self._shm.path, copy)

    def _exchange_own_sections(self, plan: RestorePlan) -> None:
        """Send each rank its own section. All ranks go through the transfers in one order, so none can deadlock."""
        group = self._group
        for rank in range(group.size):
            shard = rank % plan.snapshot_id.world_size
            server, copy = plan.sources[shard]
            split = copy.header.split
            if server == group.rank == rank:
                self._own_section, self._unpickle = self._served[shard][split:], _unpickler_for(copy)
            elif server == group.rank:
                group.send_bytes(self._served[shard][split:], rank)
            elif rank == group.rank:
                self._own_section = group.receive_bytes(copy.header.length - split, server)

    def _fetch_shared_section(self, shard: int, source: ShardSource) -> memoryview:
        """A collective call. Where all ranks are in one pod, each reads the file itself."""
        body, length = self._served.get(shard), source.copy.header.split
        if self._shm.local_world_size == self._group.size:
            return (body or self._open_unverified(source.copy))[:length]
        section = body[:length] if body else memoryview(bytearray(length))
        self._group.broadcast(section, source.server)
        return section

    def _fill_tensors(self, section: memoryview, locations: Mapping[str, TensorLocation]) -> None:
        with torch.no_grad():
            for key, location in locations.items():
                local_part(self._destinations[key]).copy_(shards.view_tensor(section, location))

    # Checking. A problem is the end of a sentence that begins with "The snapshot of step N".

    def _check_shards(self, plan: RestorePlan) -> tuple[str | None, list[_Digests]]:
        """Return a problem, or the digests of this rank's shard and of those that it serves of ranks that are gone."""
        if problem := self._check_own_section():
            return problem, []
        size = self._group.size
        must_compare = self._compare_weights and plan.snapshot_id.world_size != size
        weights = inventory.WeightFilter(self._state) if must_compare else None
        digests = [_digests_of(self._own_section, self._contents, weights)]
        for shard, body in self._served.items():
            if shard >= size:
                copy = plan.sources[shard].copy
                section = body[copy.header.split :]
                try:
                    contents = shards.read_contents(section, _unpickler_for(copy))
                except safe_pickle.UnsafePickleError as error:
                    return f"is not used: {error}", []
                digests.append(_digests_of(section, contents, weights))
        return None, digests

    def _compare_shards(self, plan: RestorePlan, reports: Sequence[tuple[str | None, list[_Digests]]]) -> str | None:
        """On rank 0. Raises `RestoreError` if the world size has changed and ranks had weights of their own."""
        if problem := next((problem for problem, _ in reports if problem), None):
            return problem
        (first_checksums, first_weights), *others = [each for _, digests in reports for each in digests]
        for _, weights in others:
            if differing := weights.items() ^ first_weights.items():
                source = f"the snapshot of step {plan.snapshot_id.step}"
                raise inventory.resize_error(source, min(differing)[0], plan.snapshot_id.world_size, self._group.size)
        if any(checksums != first_checksums for checksums, _ in others):
            return "is not used: it has one copy of what DDP should keep equal, and the ranks' copies differed"
        return None

    def _check_own_section(self) -> str | None:
        """Read the own section into `_contents`, and return whatever would keep it from loading."""
        try:
            self._contents = shards.read_contents(self._own_section, self._unpickle)
            if mismatch := self._allocate_destinations():
                return f"does not fit this run: {mismatch}"
            if self._unpickle is safe_pickle.load_plain_data:
                shards.check_is_plain_data(self._contents.packed, self._destinations.__getitem__)
        except safe_pickle.NotPlainDataError as error:
            advice = safe_pickle.SAFE_GLOBALS_ADVICE
            return f"is not used, since only plain data is taken from another pod: {error}. {advice}"
        except safe_pickle.UnsafePickleError as error:
            return f"is not used: {error}"
        return None

    def _allocate_destinations(self) -> str | None:
        """Prepare the live objects and a tensor for each key, and return any reason why the snapshot doesn't fit."""
        contents, packed = self._contents, self._contents.packed
        try:
            self._uncast_optimizers = self._prepare(contents.progress, packed)
            loading.check_fit(self._state, packed)
            accelerator = state_dicts.accelerator_of(self._state)
            self._destinations = loading.allocate_destinations(self._state, packed, accelerator)
        except RestoreError as error:
            return str(error)
        shapes = {key: tuple(local_part(self._destinations[key]).shape) for key in contents.locations}
        resharded = loading.first_resharded_tensor(packed, self._destinations) or next(
            (key for key, (_, _, shape) in contents.locations.items() if shapes[key] != shape), None
        )
        if not resharded:
            flat = {name: each for name, each in self._state.items() if isinstance(each, state_dicts.FlatShards)}
            resharded = next((name for name, each in flat.items() if not each.fits(packed[name])), None)
        return resharded and f"{resharded} is sharded differently"


def _unpickler_for(copy: ShardCopy) -> PickleLoader:
    return state_dicts.load_trusted if copy.is_own else safe_pickle.load_plain_data


def _digests_of(own_section: memoryview, contents: ShardContents, weights: inventory.WeightFilter | None) -> _Digests:
    digests = {}
    for name, record in weights.weights_in(contents.packed) if weights else ():
        if location := contents.locations.get(record["key"]):
            offset, dtype, shape = location
            end = offset + torch.Size(shape).numel() * dtype.itemsize
            digests[name] = hashlib.sha256(own_section[offset:end]).digest()
    return contents.checksums, digests


def _concatenate(lists: list[list[ShardSource]]) -> list[ShardSource]:
    return [source for each in lists for source in each]
