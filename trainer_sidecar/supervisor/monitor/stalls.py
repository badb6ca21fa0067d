"""What a heartbeat says of a stall: how long it has lasted, how long earlier ones did, and which ranks to name. Pure.

The operator sets a job's hang timeout by the earlier stalls, so a script's usual pauses don't count as hangs.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Collection
from dataclasses import replace

from trainer_sidecar.protocol.heartbeat import REPORT_SECONDS, RankState, sampling_period
from trainer_sidecar.protocol.wire import encode

_PERIODS_PER_SAMPLE = 4  # at most, as a hang timeout is about to expire
_MAX_STATES_BYTES = 64 * 1024
_MAX_STACKS = 2
_LONG_STALL_SECONDS = 3.0  # a stall counts among `Heartbeat.pauses` if it lasts this long,
_LONG_STALL_STEPS = 5  # and as long as this many steps
_WINDOW = 51


class StallTracker:
    """Measures the pod's present stall, in `quiet` seconds, and learns from those that have ended."""

    def __init__(self) -> None:
        self.quiet = self.longest_quiet = self.longest_idle = 0.0
        self.pauses = 0
        self._progress_at = self._stepped_at = 0.0
        self._steps = 0
        self._has_begun = False
        self._idle = 0.0
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._stall_seconds: deque[float] = deque(maxlen=_WINDOW)

    def advance(
        self, now: float, elapsed: float, progress_at: float, steps: int, stepped_at: float, begun: bool
    ) -> None:
        """Take in a sample. `elapsed` is the observed time since the last, and `begun` says that training has begun."""
        self.quiet += elapsed
        if progress_at > self._progress_at:
            age = min(max(now - progress_at, 0.0), elapsed)
            if self._has_begun:
                self._end_stall(self.quiet - age, steps - self._steps)
            self.quiet, self._progress_at, self._idle = age, progress_at, 0.0
        if steps != self._steps:
            if 0 < self._steps < steps:
                self._step_seconds.append((stepped_at - self._stepped_at) / (steps - self._steps))
            self._steps, self._stepped_at = steps, stepped_at
        self._has_begun = begun

    def seconds_to_next_sample(self, timeout: float) -> float:
        """Time the samples so that one falls on the moment at which the stall has lasted `timeout` seconds.

        None follows closely on another: over so short a time, an idle rank can't be told from a working one.
        """
        left, gap = timeout - self.quiet, min(REPORT_SECONDS, _PERIODS_PER_SAMPLE * sampling_period(timeout))
        if not 0 < left < 2 * gap:
            return math.inf
        return left / 2 if left > gap else max(left, gap / 2)

    def record_idle(self, seconds: float) -> None:
        self._idle = max(self._idle, seconds)

    def _end_stall(self, seconds: float, new_steps: int) -> None:
        usual = self._step_seconds or (() if self._steps else self._stall_seconds)
        step = statistics.median(usual) if usual else None
        # A sample shows only the last progress before it, so the steps before that one are subtracted.
        if step is not None:
            seconds = max(seconds - max(new_steps - 1, 0) * step, min(seconds, step))
            self.pauses += seconds >= max(_LONG_STALL_SECONDS, _LONG_STALL_STEPS * step)
        self._stall_seconds.append(seconds)
        self.longest_quiet = max(self.longest_quiet, seconds)
        self.longest_idle = max(self.longest_idle, self._idle)


def shortlist(states: Collection[RankState]) -> tuple[RankState, ...]:
    """Return, by rank, the likeliest culprits that fit a report. A waiting rank is kept as evidence."""
    furthest: dict[str, int] = {}
    for state in states:
        for counts in state.sequences:
            furthest[counts.group] = max(furthest.get(counts.group, 0), counts.queued)

    def likeliest_first(state: RankState) -> tuple[float, ...]:
        behind = sum(furthest[counts.group] - counts.queued for counts in state.sequences)
        idle = 0 if state.waiting else round(state.idle_seconds)
        proofs = -state.stopped_seconds, -state.failed_seconds, -state.blocked_seconds, not state.stalled_seconds
        # Of the ranks that wait, those that may yet move must not be left out.
        return *proofs, state.waiting, not state.may_go_on, -idle, -behind, -state.waiting_from, state.rank

    ordered = sorted(states, key=likeliest_first)
    with_stack = [state.rank for state in ordered if state.stack][:_MAX_STACKS]
    if waiter := next((state for state in ordered[_MAX_STACKS:] if state.waiting), None):
        ordered.remove(waiter)
        ordered.insert(_MAX_STACKS, waiter)
    kept, room = [], _MAX_STATES_BYTES
    for state in ordered:
        sent = state if state.rank in with_stack else replace(state, stack="")
        if (room := room - len(encode(sent))) < 0:
            break
        kept.append(sent)
    return tuple(sorted(kept, key=lambda state: state.rank))
