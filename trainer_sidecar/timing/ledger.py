"""Takes finished timelines, and publishes each one once its clock can be read."""

from __future__ import annotations

import dataclasses
import sys
from collections import deque
from typing import Any

from trainer_sidecar.protocol.timings import MAX_SECTIONS
from trainer_sidecar.timing.clocks import Clock
from trainer_sidecar.timing.ring import Notes, Writer
from trainer_sidecar.timing.timeline import ASIDE, Timeline

_MAX_UNREAD = 64  # steps that the host is ahead of the device
_SECONDS_PER_TIMELINE = 150e-6  # its hooks and sums, which run from cold caches
_FREE_SECONDS = 100e-6  # what timing may cost in any step,
_FREE_SHARE = 0.001  # or this share of a longer one
_LEAST_SHARE = 1 / 50
_STEPS_IN_A_REPORT = 16  # enough for its medians
_GOLDEN_RATIO = 0.6180339887498949


class Ledger:
    def __init__(self) -> None:
        self.notes = Notes()
        self.report_seconds = 0.0  # if known
        self._writer: Writer | None = None
        self._unread: deque[tuple[Clock, Timeline]] = deque()
        self._share = self._needed_share = 1.0
        self._has_complained = False

    def open(self, path: str) -> None:
        self._writer = Writer(path)
        if self.notes != Notes():
            self._writer.note(self.notes)

    def close(self) -> None:
        self._unread.clear()
        if self._writer:
            self._writer.withdraw()
        self._writer = None

    def unread(self) -> list[Timeline]:
        return [timeline for _, timeline in self._unread]

    def amend(self, **changes: Any) -> None:
        self.notes = dataclasses.replace(self.notes, **changes)
        if self._writer:
            self._writer.note(self.notes)

    def place_of(self, name: str) -> int | None:
        if name not in self.notes.sections:
            if len(self.notes.sections) == MAX_SECTIONS:
                if not self._has_complained:
                    complain(f"section {name!r} and any further ones are not timed: {MAX_SECTIONS} is the most")
                self._has_complained = True
                return None
            self.amend(sections=(*self.notes.sections, name))
        return self.notes.sections.index(name)

    def wants(self, step: int) -> bool:
        """Where steps are short or marks many, some are timed. Ranks pick the same, in step with no period."""
        return step * _GOLDEN_RATIO % 1 < self._share and len(self._unread) < _MAX_UNREAD

    def add(self, clock: Clock, timeline: Timeline) -> None:
        self._unread.append((clock, timeline))

    def publish(self) -> None:
        while self._unread and self._writer:
            clock, timeline = self._unread[0]
            if (gaps := clock.gaps(timeline.stamps)) is None:
                return
            self._unread.popleft()
            clock.release(timeline.stamps)
            step = timeline.add_up(gaps, len(self.notes.sections))
            self._writer.add(step)
            # An evaluation makes many marks, which say nothing of the steps to come.
            marks = sum(stretch.kind != ASIDE for stretch in timeline.stretches)
            cost = _SECONDS_PER_TIMELINE + marks * clock.seconds_per_mark
            allowed = max(_FREE_SECONDS, _FREE_SHARE * step.seconds)
            needed = _STEPS_IN_A_REPORT * step.seconds / self.report_seconds if self.report_seconds else 1.0
            self._needed_share = min(1.0, max(needed, self._needed_share / 2))  # one short step says little
            self._share = max(_LEAST_SHARE, min(self._needed_share, allowed / max(cost, allowed)))


def complain(message: str) -> None:
    print(f"rtj: {message}", file=sys.stderr)
