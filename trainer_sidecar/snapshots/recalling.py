"""Resuming from a snapshot, on all ranks together. Pieces travel only on the job's own process group."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from trainer_sidecar.checkpoint import fitting, fsdp1, packing, resizing
from trainer_sidecar.checkpoint.choosing import Choice
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.layouts import local_part
from trainer_sidecar.checkpoint.packing import Loader, Stateful
from trainer_sidecar.checkpoint.restoring import Prepare, Restored, load_holders
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.snapshots import pieces, plain, plans, slots, stored
from trainer_sidecar.snapshots.home import Home, was_written_here
from trainer_sidecar.snapshots.pieces import Contents, Spot
from trainer_sidecar.snapshots.plans import Recall, Source
from trainer_sidecar.snapshots.slots import Copy

Sample = tuple[list[int], dict[str, bytes]]  # of a piece: its checksums, and at another size its own weights' digests


def recall(
    control_group: ControlGroup,
    home: Home,
    choice: Choice,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
    prepare: Prepare = lambda progress, entries: (),
) -> Restored | None:
    """Load `state`, or leave it untouched and return None if a checkpoint is the newest that is whole."""
    recalling = _Recalling(control_group, home, choice, state, warn, prepare)
    plan = recalling.find()
    if home.seat == 0:
        home.keep_only(plan.moment if plan else None)
    if plan is None:
        return None
    progress = recalling.load(plan, before_loading)
    is_stored = any(stored.is_stored(source.copy) for source in plan.sources)
    path = choice.folder.snapshots_path if is_stored else home.path
    return Restored(path, plan.moment.step, plan.moment.world_size, progress, recalling.stored_step)


class _Recalling:
    def __init__(
        self,
        control_group: ControlGroup,
        home: Home,
        choice: Choice,
        state: Mapping[str, Stateful],
        warn: Callable[[str, str], None],
        prepare: Prepare,
    ) -> None:
        self._control_group, self._home, self._choice, self._warn = control_group, home, choice, warn
        self._state = {name: fsdp1.holder_of(holder) for name, holder in state.items()}
        self._prepare = prepare
        self._uncast: Sequence[Any] = ()
        self._pods: list[str] = []  # these two on rank 0
        self._copies: dict[str, list[Copy]] = {}
        self._bodies: dict[int, memoryview] = {}  # the pieces that this rank serves
        self._own = memoryview(b"")
        self._load: Loader = plain.loads
        self._contents: Contents
        self._destinations: dict[str, torch.Tensor] = {}
        self.stored_step = 0

    def find(self) -> Recall | None:
        home, control_group = self._home, self._control_group
        plan, self.stored_step = control_group.gather_broadcast(
            lambda: (home.order.folder, [] if home.seat else home.copies()), self._survey
        )
        while plan and (damaged := control_group.gather_broadcast(partial(self._open, plan), _joined)):
            plan, _ = control_group.gather_broadcast(lambda: None, lambda _: self._choose(without=damaged))
        if plan is None:
            return None
        if control_group.rank == 0 and (
            copy := next((copy for _, copy in plan.sources if stored.is_stored(copy)), None)
        ):
            with contextlib.suppress(OSError):  # a volume that can't be written can still be resumed from
                stored.count_recall(self._choice.folder, copy)
        self._deliver_own_sections(plan)
        if problem := control_group.gather_broadcast(partial(self._examine, plan), partial(self._judge, plan)):
            self._warn("SnapshotSkipped", f"The snapshot of step {plan.moment.step} {problem}")
            return None
        return plan

    def load(self, plan: Recall, before_loading: Callable[[Mapping[str, Any]], None]) -> Mapping[str, Any]:
        contents = self._contents
        before_loading(contents.progress)
        missing = set(contents.shared)
        self._fill(self._own, contents.spots)
        for piece, source in enumerate(plan.sources):
            if source.copy.header.split:
                section = self._shared_section(piece, source)
                spots = pieces.read_spots(section)
                self._fill(section, {key: spot for key, spot in spots.items() if key in missing})
                missing -= spots.keys()

        def finish() -> None:
            if missing:
                raise ValueError(f"no rank's snapshot has {min(missing)}")
            try:
                load_holders(self._state, contents.entries, self._destinations, "memory", self._load, self._uncast)
            except RestoreError as error:  # a restart will turn to storage
                raise ValueError(str(error)) from error
            for name, groups in contents.settings.items():
                optimizer: Any = self._state[name]
                for group, settings in zip(optimizer.param_groups, groups, strict=True):
                    group.update(settings)

        self._control_group.gather_broadcast(finish, self._choice.pin)
        return contents.progress

    def _shared_section(self, piece: int, source: Source) -> memoryview:
        """A collective call. Where all ranks are in one pod, each reads the file itself."""
        body, length = self._bodies.get(piece), source.copy.header.split
        if self._home.neighbours == self._control_group.size:
            return (body or self._map_body(source.copy))[:length]
        section = body[:length] if body else memoryview(bytearray(length))
        self._control_group.broadcast(section, source.server)
        return section

    def _open_body(self, copy: Copy) -> memoryview | None:
        if stored.is_stored(copy):
            return stored.open_body(self._choice.folder, copy)
        return slots.open_body(self._home.path, copy)

    def _map_body(self, copy: Copy) -> memoryview:
        if stored.is_stored(copy):
            return stored.map_body(self._choice.folder, copy)
        return slots.map_body(self._home.path, copy)

    def _survey(self, reports: Sequence[tuple[str, list[Copy]]]) -> tuple[Recall | None, int]:
        self._pods = [pod for pod, _ in reports]
        self._copies = {pod: copies for pod, copies in reports if copies}
        self._copies[plans.STORAGE] = stored.copies_in(self._choice.folder)
        return self._choose()

    def _choose(self, without: Sequence[Source] = ()) -> tuple[Recall | None, int]:
        for server, copy in without:
            self._copies[plans.STORAGE if stored.is_stored(copy) else self._pods[server]].remove(copy)
            self._warn("SnapshotSkipped", f"A copy of step {copy.header.moment.step} does not match its checksum")
        head, newest = self._choice.survey()
        saved = (newest.epoch, newest.step) if newest else (0, 0)
        return plans.choose(self._copies, self._pods, saved, head), saved[1]

    def _open(self, plan: Recall) -> list[Source]:
        """Return the damaged ones."""
        served = {
            piece: source for piece, source in enumerate(plan.sources) if source.server == self._control_group.rank
        }
        opened = {piece: self._open_body(source.copy) for piece, source in served.items()}
        self._bodies = {piece: body for piece, body in opened.items() if body}
        return [source for piece, source in served.items() if piece not in self._bodies]

    def _deliver_own_sections(self, plan: Recall) -> None:
        """All ranks go through the deliveries in one order, so none waits for another that waits for it."""
        control_group = self._control_group
        for rank in range(control_group.size):
            piece = rank % plan.moment.world_size
            server, copy = plan.sources[piece]
            header = copy.header
            if server == control_group.rank == rank:
                self._own = self._bodies[piece][header.split :]
                if was_written_here(copy):
                    self._load = packing.load_trusted
            elif server == control_group.rank:
                control_group.send_bytes(self._bodies[piece][header.split :], rank)
            elif rank == control_group.rank:
                self._own = control_group.receive_bytes(header.length - header.split, server)

    def _examine(self, plan: Recall) -> tuple[str | None, list[Sample]]:
        """A rank answers for its own piece, and for those that it serves of ranks that are gone."""
        if problem := self._problem():
            return problem, []
        size = self._control_group.size
        weights = resizing.Weights(self._state) if plan.moment.world_size != size else None
        samples = [_sample(self._own, self._contents, weights)]
        for piece, body in self._bodies.items():
            if piece >= size:
                copy = plan.sources[piece].copy
                own = body[copy.header.split :]
                try:
                    contents = pieces.read_contents(
                        own, packing.load_trusted if was_written_here(copy) else plain.loads
                    )
                except plain.Refused as error:
                    return f"is not used: {error}", []
                samples.append(_sample(own, contents, weights))
        return None, samples

    def _judge(self, plan: Recall, reports: Sequence[tuple[str | None, list[Sample]]]) -> str | None:
        if problem := next((problem for problem, _ in reports if problem), None):
            return problem
        first, *others = [sample for _, samples in reports for sample in samples]
        for _, digests in others:
            if differing := digests.items() ^ first[1].items():
                source = f"the snapshot of step {plan.moment.step}"
                raise resizing.refusal(source, min(differing)[0], plan.moment.world_size, self._control_group.size)
        if any(sums != first[0] for sums, _ in others):
            return "is not used: it has one copy of what DDP should keep equal, and the ranks' copies differed"
        return None

    def _problem(self) -> str | None:
        """Whatever would keep the snapshot from loading is found here, while storage can still take over."""
        try:
            self._contents = pieces.read_contents(self._own, self._load)
            if misfit := self._misfit():
                return f"does not fit this run: {misfit}"
            if self._load is plain.loads:
                pieces.check_is_data(self._contents.entries, self._destinations.__getitem__)
        except plain.NotData as error:
            return f"is not used, since only plain data is taken from another pod: {error}. {plain.ADVICE}"
        except plain.Refused as error:
            return f"is not used: {error}"
        return None

    def _misfit(self) -> str | None:
        contents = self._contents
        try:
            self._uncast = self._prepare(contents.progress, contents.entries)
            fitting.check_fit(self._state, contents.entries)
            accelerator = packing.accelerator_of(self._state)
            self._destinations = fitting.destinations(self._state, contents.entries, accelerator)
        except RestoreError as error:
            return str(error)
        shapes = {key: tuple(local_part(self._destinations[key]).shape) for key in contents.spots}
        moved = fitting.first_moved(contents.entries, self._destinations) or next(
            (key for key, spot in contents.spots.items() if shapes[key] != spot[2]), None
        )
        if not moved:
            flats = {name: each for name, each in self._state.items() if isinstance(each, fsdp1.FlatShards)}
            moved = next((name for name, each in flats.items() if not each.fits(contents.entries[name])), None)
        return moved and f"{moved} is sharded otherwise"

    def _fill(self, section: memoryview, spots: Mapping[str, Spot]) -> None:
        with torch.no_grad():
            for key, spot in spots.items():
                local_part(self._destinations[key]).copy_(pieces.view(section, spot))


def _sample(own: memoryview, contents: Contents, weights: resizing.Weights | None) -> Sample:
    digests = {}
    for name, record in weights.among(contents.entries) if weights else ():
        if spot := contents.spots.get(record["key"]):
            offset, dtype, shape = spot
            digests[name] = hashlib.sha256(own[offset : offset + torch.Size(shape).numel() * dtype.itemsize]).digest()
    return contents.checksums, digests


def _joined(lists: list[list[Source]]) -> list[Source]:
    return [source for each in lists for source in each]
