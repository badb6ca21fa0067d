"""When to save: the time between periodic saves, and how to use the time that is left for a last one. No I/O."""

from __future__ import annotations

import math

ASSUMED_SECONDS_BETWEEN_FAULTS = 3600.0  # where no operator counts them
FIRST_SAVE_SECONDS = 5.0  # early, to learn what a save costs and whether it works
SHORTEST_SECONDS = 10.0
LONGEST_SECONDS = 3600.0
RETRY_SECONDS = 75.0  # long enough for a last save to outlast an outage of a minute
LONGEST_PAUSE_SECONDS = 4.0
_SHARE_AFTER_FAILURE = 0.1  # of the interval, until the next try
_TRIES_FOR_PERMANENT_ERRORS = 3
_ASSUMED_NOTICE_SECONDS = 30.0  # torchrun's grace period, and Kubernetes' default


def seconds_between_saves(interval_seconds: float | None, cost: float | None, fault_seconds: float | None) -> float:
    """The user's interval, or for `auto` (None) the one that loses least time to saves and faults together.

    That is Young's square root (1974) with Daly's further terms (2006). `cost` is the seconds that a save takes from
    training, and `fault_seconds` the mean time between faults.
    """
    if interval_seconds is not None:
        return interval_seconds
    if cost is None:
        return FIRST_SAVE_SECONDS
    between = fault_seconds or ASSUMED_SECONDS_BETWEEN_FAULTS
    ratio = cost / (2 * between)
    best = math.sqrt(2 * cost * between) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost if ratio < 1 else between
    return min(max(best, SHORTEST_SECONDS), LONGEST_SECONDS)


def seconds_after_failed_save(interval_seconds: float) -> float:
    """How soon to try again after a periodic save has failed, given the usual interval."""
    return min(interval_seconds, max(_SHARE_AFTER_FAILURE * interval_seconds, SHORTEST_SECONDS))


def pause_before_retry(
    tries: int, spent_seconds: float, seconds_left: float | None, is_transient: bool
) -> float | None:
    """The seconds to wait after a last save has failed `tries` times, or None to give it up.

    `spent_seconds` are since the first failure, and `seconds_left` until the ranks are killed, if that is known.
    """
    pause = min(0.25 * 2.0 ** min(tries - 1, 10), LONGEST_PAUSE_SECONDS)
    is_too_late = seconds_left is not None and pause >= seconds_left
    if is_too_late or spent_seconds >= RETRY_SECONDS or (not is_transient and tries >= _TRIES_FOR_PERMANENT_ERRORS):
        return None
    return pause


def should_cancel_older_save(running_seconds: float, save_seconds: float | None, seconds_left: float | None) -> bool:
    """At a stop: whether to cancel the background save of an earlier step in favour of a new save.

    The new save takes longer than the rest of the old one, so it must be sure to finish in `seconds_left`.
    `save_seconds` is how long the last whole save took.
    """
    expected = 5 * running_seconds if save_seconds is None else 1.5 * max(save_seconds, running_seconds)
    return expected < (_ASSUMED_NOTICE_SECONDS if seconds_left is None else seconds_left)
