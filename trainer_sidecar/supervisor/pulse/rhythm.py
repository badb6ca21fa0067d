"""The pod's beats, and the quiet spells between them. Pure."""

from __future__ import annotations

import math
import statistics
from collections import deque

_PAUSE_SECONDS = 3.0
_PAUSE_STEPS = 5
_WINDOW = 51
_LOOK_SECONDS = 1.0  # between samples, as a rule
_SHORTEST_LIMIT_SECONDS = 1.0


class Rhythm:
    def __init__(self) -> None:
        self.quiet = self.longest_quiet = self.longest_idle = 0.0
        self.pauses = 0
        self._beat_at = self._stepped_at = 0.0
        self._steps = 0
        self._has_begun = False
        self._idle = 0.0
        self._step_seconds: deque[float] = deque(maxlen=_WINDOW)
        self._spells: deque[float] = deque(maxlen=_WINDOW)

    def advance(self, now: float, elapsed: float, beat_at: float, steps: int, stepped_at: float, begun: bool) -> None:
        """Take in a sample. `elapsed` is the watched time since the last, and `begun` that the first step is over."""
        self.quiet += elapsed
        if beat_at > self._beat_at:
            age = min(max(now - beat_at, 0.0), elapsed)
            if self._has_begun:
                self._end_spell(self.quiet - age, steps - self._steps)
            self.quiet, self._beat_at, self._idle = age, beat_at, 0.0
        if steps != self._steps:
            if 0 < self._steps < steps:
                self._step_seconds.append((stepped_at - self._stepped_at) / (steps - self._steps))
            self._steps, self._stepped_at = steps, stepped_at
        self._has_begun = begun

    def seconds_to_look(self, limit: float) -> float:
        """When to sample next, so that a sample falls on the moment at which the spell has lasted `limit` seconds.

        None comes hard upon another: over so short a time, a rank that is idle can't be told from one at work.
        """
        left, look = limit - self.quiet, min(_LOOK_SECONDS, max(limit, _SHORTEST_LIMIT_SECONDS) * 2 / 3)
        if not 0 < left < 2 * look:
            return math.inf
        return left / 2 if left > look else max(left, look / 2)

    def note_idle(self, seconds: float) -> None:
        self._idle = max(self._idle, seconds)

    def _end_spell(self, seconds: float, new_steps: int) -> None:
        usual = self._step_seconds or (() if self._steps else self._spells)
        step = statistics.median(usual) if usual else None
        # A sample shows only the last of its beats, so the steps before that one are taken off.
        if step is not None:
            seconds = max(seconds - max(new_steps - 1, 0) * step, min(seconds, step))
            self.pauses += seconds >= max(_PAUSE_SECONDS, _PAUSE_STEPS * step)
        self._spells.append(seconds)
        self.longest_quiet = max(self.longest_quiet, seconds)
        self.longest_idle = max(self.longest_idle, self._idle)
