"""Scores from 0 to 1, as NVRx's `ReportGenerator` defines them: a reference median over the rank's own median."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

Medians = Mapping[int, Mapping[str, float]]
"""Seconds, by rank and section."""


@dataclass(frozen=True)
class Thresholds:
    """A score under its threshold is low. None, like 0, switches that score off."""

    relative: float | None = 0.7
    individual: float | None = 0.7


@dataclass(frozen=True, slots=True)
class Score:
    relative: float | None
    """Against the fastest rank. None, where NVRx has NaN, for a section that some rank did not run."""
    individual: float
    """Against the rank's own fastest report so far."""

    def is_low(self, thresholds: Thresholds) -> bool:
        """The plain NVRx rule."""
        return is_under(self.relative, thresholds.relative) or is_under(self.individual, thresholds.individual)


class Scorer:
    """Scores one report after another. It remembers one number per rank and section."""

    def __init__(self) -> None:
        self._own_best: dict[tuple[int, str], float] = {}

    def score(self, medians: Medians) -> dict[int, dict[str, Score]]:
        sections = {section for own in medians.values() for section in own}
        fastest = {
            section: min(own[section] for own in medians.values())
            for section in sections
            if all(section in own for own in medians.values())
        }
        return {
            rank: {section: self._score(rank, section, own[section], fastest.get(section)) for section in own}
            for rank, own in medians.items()
        }

    def _score(self, rank: int, section: str, seconds: float, fastest: float | None) -> Score:
        best = self._own_best[rank, section] = min(seconds, self._own_best.get((rank, section), math.inf))
        return Score(None if fastest is None else _ratio(fastest, seconds), _ratio(best, seconds))


def is_under(score: float | None, threshold: float | None) -> bool:
    return score is not None and threshold is not None and score < threshold


def _ratio(reference: float, seconds: float) -> float:
    return reference / seconds if seconds else 1.0
