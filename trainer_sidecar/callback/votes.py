"""What ranks vote on, and how the votes add up. No I/O."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple


class Vote(NamedTuple):
    """One rank's wishes or, added up, the decision of all."""

    boundary: int  # the first boundary between steps that the rank has not passed
    stop: bool = False
    save: bool = False
    requests: int = 0  # the supervisor's count of requests to save


def tally(votes: Iterable[Vote]) -> Vote:
    """Do all that anyone wants, at the first boundary that nobody has passed."""
    boundaries, stops, saves, requests = zip(*votes, strict=True)
    return Vote(max(boundaries), any(stops), any(saves), max(requests))


def encode(vote: Vote) -> str:
    return ",".join(str(int(field)) for field in vote) + ";"


def decode(text: str) -> list[Vote]:
    fields = (map(int, vote.split(",")) for vote in text.split(";")[:-1])
    return [Vote(boundary, bool(stop), bool(save), requests) for boundary, stop, save, requests in fields]
