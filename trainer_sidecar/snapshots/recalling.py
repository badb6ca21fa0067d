"""Resuming from memory, on all ranks together. Pieces travel only on the job's own process group."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from trainer_sidecar.checkpoint import fitting, packing
from trainer_sidecar.checkpoint.choosing import Choice
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.packing import Loader, Stateful
from trainer_sidecar.checkpoint.restoring import Restored, load_holders
from trainer_sidecar.checkpoint.team import Team
from trainer_sidecar.snapshots import pieces, plain, plans, slots
from trainer_sidecar.snapshots.home import Home, was_written_here
from trainer_sidecar.snapshots.pieces import Contents, Spot
from trainer_sidecar.snapshots.plans import Recall, Source
from trainer_sidecar.snapshots.slots import Copy


def recall(
    team: Team,
    home: Home,
    choice: Choice,
    state: Mapping[str, Stateful],
    before_loading: Callable[[Mapping[str, Any]], None],
    warn: Callable[[str, str], None],
) -> Restored | None:
    """Load `state`, or leave it untouched and return None if storage has the newest that is whole."""
    recalling = _Recalling(team, home, choice, state, warn)
    plan = recalling.find()
    if home.seat == 0:
        home.keep_only(plan.moment if plan else None)
    if plan is None:
        return None
    progress = recalling.load(plan, before_loading)
    return Restored(home.path, plan.moment.step, plan.moment.world_size, progress, recalling.stored_step)


class _Recalling:
    def __init__(
        self, team: Team, home: Home, choice: Choice, state: Mapping[str, Stateful], warn: Callable[[str, str], None]
    ) -> None:
        self._team, self._home, self._choice, self._warn = team, home, choice, warn
        self._state = {name: packing.unwrap(holder) for name, holder in state.items()}
        self._pods: list[str] = []  # these two on rank 0
        self._copies: dict[str, list[Copy]] = {}
        self._bodies: dict[int, memoryview] = {}  # the pieces that this rank serves
        self._own = memoryview(b"")
        self._load: Loader = plain.loads
        self._contents: Contents
        self._destinations: dict[str, torch.Tensor] = {}
        self.stored_step = 0

    def find(self) -> Recall | None:
        home, team = self._home, self._team
        plan, self.stored_step = team.agree(
            lambda: (home.order.folder, [] if home.seat else home.copies()), self._survey
        )
        while plan and (damaged := team.agree(partial(self._open, plan), _joined)):
            plan, _ = team.agree(lambda: None, lambda _: self._choose(without=damaged))
        if plan is None:
            return None
        self._deliver_own_sections(plan)
        if problem := team.agree(self._problem, lambda found: next(filter(None, found), None)):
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
                load_holders(self._state, contents.entries, self._destinations, "memory", self._load)
            except RestoreError as error:  # a restart will turn to storage
                raise ValueError(str(error)) from error
            for name, groups in contents.settings.items():
                optimizer: Any = self._state[name]
                for group, settings in zip(optimizer.param_groups, groups, strict=True):
                    group.update(settings)

        self._team.agree(finish, self._choice.pin)
        return contents.progress

    def _shared_section(self, piece: int, source: Source) -> memoryview:
        """A collective call. Where all ranks are in one pod, each reads the file itself."""
        body, length = self._bodies.get(piece), source.copy.header.split
        if self._home.neighbours == self._team.size:
            return (body or slots.map_body(self._home.path, source.copy))[:length]
        section = body[:length] if body else memoryview(bytearray(length))
        self._team.broadcast(section, source.server)
        return section

    def _survey(self, reports: Sequence[tuple[str, list[Copy]]]) -> tuple[Recall | None, int]:
        self._pods = [pod for pod, _ in reports]
        self._copies = {pod: copies for pod, copies in reports if copies}
        return self._choose()

    def _choose(self, without: Sequence[Source] = ()) -> tuple[Recall | None, int]:
        for server, copy in without:
            self._copies[self._pods[server]].remove(copy)
            self._warn("SnapshotSkipped", f"A copy of step {copy.header.moment.step} does not match its checksum")
        head, newest = self._choice.survey()
        stored = (newest.epoch, newest.step) if newest else (0, 0)
        return plans.choose(self._copies, self._pods, stored, head), stored[1]

    def _open(self, plan: Recall) -> list[Source]:
        """Return the damaged ones."""
        served = {piece: source for piece, source in enumerate(plan.sources) if source.server == self._team.rank}
        opened = {piece: slots.open_body(self._home.path, source.copy) for piece, source in served.items()}
        self._bodies = {piece: body for piece, body in opened.items() if body}
        return [source for piece, source in served.items() if piece not in self._bodies]

    def _deliver_own_sections(self, plan: Recall) -> None:
        """All ranks go through the deliveries in one order, so none waits for another that waits for it."""
        team = self._team
        for rank in range(team.size):
            piece = rank % plan.moment.world_size
            server, copy = plan.sources[piece]
            header = copy.header
            if server == team.rank == rank:
                self._own = self._bodies[piece][header.split :]
                if was_written_here(copy):
                    self._load = packing.load_trusted
            elif server == team.rank:
                team.send_bytes(self._bodies[piece][header.split :], rank)
            elif rank == team.rank:
                self._own = team.receive_bytes(header.length - header.split, server)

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
            fitting.check_fit(self._state, contents.entries)
        except RestoreError as error:
            return str(error)
        self._destinations = fitting.destinations(self._state, contents.entries, packing.accelerator_of(self._state))
        shapes = {key: tuple(pieces.local_part(self._destinations[key]).shape) for key in contents.spots}
        return next(
            (f"{key} is sharded otherwise" for key, spot in contents.spots.items() if shapes[key] != spot[2]), None
        )

    def _fill(self, section: memoryview, spots: Mapping[str, Spot]) -> None:
        with torch.no_grad():
            for key, spot in spots.items():
                pieces.local_part(self._destinations[key]).copy_(pieces.view(section, spot))


def _joined(lists: list[list[Source]]) -> list[Source]:
    return [source for each in lists for source in each]
