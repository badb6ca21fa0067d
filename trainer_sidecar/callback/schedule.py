"""How long to train between periodic saves."""

from __future__ import annotations

import math

ASSUMED_SECONDS_BETWEEN_FAULTS = 3600.0
FIRST_SAVE_SECONDS = 5.0  # early, to learn what a save costs and whether it works
SHORTEST_SECONDS = 10.0
LONGEST_SECONDS = 3600.0


def seconds_between_saves(interval_seconds: float | None, save_seconds: float | None) -> float:
    """The user's interval, or for `auto` the one that loses least time to saves and faults together (Young, 1974)."""
    if interval_seconds is not None:
        return interval_seconds
    if save_seconds is None:
        return FIRST_SAVE_SECONDS
    best = math.sqrt(2 * save_seconds * ASSUMED_SECONDS_BETWEEN_FAULTS)
    return min(max(best, SHORTEST_SECONDS), LONGEST_SECONDS)
