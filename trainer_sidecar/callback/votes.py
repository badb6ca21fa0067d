"""What ranks vote on, and how the votes add up. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from trainer_sidecar.checkpoint.parcels import carried


@carried
class Vote(NamedTuple):
    """One rank's wishes or, added up, the decision of all."""

    boundary: int  # the first boundary between steps that the rank has not passed
    stop: bool = False
    save: bool = False
    requests: int = 0  # the supervisor's count of requests to save
    waits: bool = False  # training is not to go on before the save is committed
    pace: int = 0  # the steps between snapshots; 0 is no opinion


def tally(votes: Iterable[Vote]) -> Vote:
    """Do all that anyone wants, at the first boundary that nobody has passed."""
    boundaries, stops, saves, requests, waits, paces = zip(*votes, strict=True)
    return Vote(max(boundaries), any(stops), any(saves), max(requests), any(waits), max(paces))


def encode(vote: Vote) -> str:
    return ",".join(str(int(field)) for field in vote) + ";"


def decode(text: str) -> list[Vote]:
    fields = (map(int, vote.split(",")) for vote in text.split(";")[:-1])
    return [
        Vote(boundary, bool(stop), bool(save), requests, bool(waits), pace)
        for boundary, stop, save, requests, waits, pace in fields
    ]
