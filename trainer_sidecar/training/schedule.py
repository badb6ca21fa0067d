"""How long to train between periodic saves, and what to do with the time that is left for a last one."""

from __future__ import annotations

import math

ASSUMED_SECONDS_BETWEEN_FAULTS = 3600.0  # where no operator counts them
FIRST_SAVE_SECONDS = 5.0  # early, to learn what a save costs and whether it works
SHORTEST_SECONDS = 10.0
LONGEST_SECONDS = 3600.0
RETRY_SECONDS = 75.0  # for a last save: an outage of a minute
LONGEST_PAUSE_SECONDS = 4.0
_HOPELESS_TRIES = 3
_ASSUMED_NOTICE_SECONDS = 30.0  # torchrun's, and Kubernetes' default


def seconds_between_saves(interval_seconds: float | None, cost: float | None, fault_seconds: float | None) -> float:
    """The user's interval, or for `auto` the one that loses least time to saves and faults together.

    That is Young's square root (1974) with Daly's further terms (2006). `cost` is what a save takes from training.
    """
    if interval_seconds is not None:
        return interval_seconds
    if cost is None:
        return FIRST_SAVE_SECONDS
    between = fault_seconds or ASSUMED_SECONDS_BETWEEN_FAULTS
    ratio = cost / (2 * between)
    best = math.sqrt(2 * cost * between) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost if ratio < 1 else between
    return min(max(best, SHORTEST_SECONDS), LONGEST_SECONDS)


def pause_before_retry(tries: int, spent_seconds: float, seconds_left: float | None, may_pass: bool) -> float | None:
    """After a last save has failed `tries` times, or None to give it up. `spent_seconds` are since the first."""
    pause = min(0.25 * 2.0 ** min(tries - 1, 10), LONGEST_PAUSE_SECONDS)
    is_too_late = seconds_left is not None and pause >= seconds_left
    if is_too_late or spent_seconds >= RETRY_SECONDS or (not may_pass and tries >= _HOPELESS_TRIES):
        return None
    return pause


def calls_off_older_save(running_seconds: float, save_seconds: float | None, seconds_left: float | None) -> bool:
    """At a stop. A new save takes longer than the rest of the old one, so it must be sure to finish in its place.

    `save_seconds` is how long the last whole save took.
    """
    expected = 5 * running_seconds if save_seconds is None else 1.5 * max(save_seconds, running_seconds)
    return expected < (_ASSUMED_NOTICE_SECONDS if seconds_left is None else seconds_left)
