"""Adding to a job's TrainingHistory, and thinning it so that it always fits in one object.

Each addition is itself a small `History`, made by `from_status` or `from_assessment`. `extend` appends it, and thins
evenly over time, so that an old job's history still covers its whole life.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from functools import reduce

from rtj.api.history import (
    MAX_BANDS,
    MAX_FRAMES,
    MAX_INCIDENTS,
    MAX_POINTS,
    NO_SCORE,
    History,
    IncidentTotal,
    ProgressPoint,
    ScoreFrame,
)
from rtj.api.status import Incident, JobStatus
from rtj.api.stragglers import Score, lowest
from rtj.policy.assessment import Assessment
from trainer_sidecar.protocol.timings import RankScore

_MAX_INCIDENT_BYTES = 600_000  # of all: etcd takes 1.5 MB


def from_status(status: JobStatus, now: float) -> History:
    """Return a history with the job's present progress and its incidents."""
    point = ProgressPoint(time=now, attempt=status.attempt, replicas=status.replicas, step=status.step)
    return History(points=[point], incidents=status.incidents)


def from_assessment(assessment: Assessment, now: float) -> History:
    """Return a history with one frame of the ranks' scores."""
    if not assessment.scores:
        return History()
    ranks = max(itertools.chain(assessment.node_ranks, (each.rank for each in assessment.scores))) + 1
    bands = [NO_SCORE] * min(ranks, MAX_BANDS)
    scores = sorted(_whole_step_scores(assessment), key=_percent)
    for each in reversed(scores):  # so the worst of a band comes last
        bands[each.rank * len(bands) // ranks] = _percent(each)
    worst = Score(**dataclasses.asdict(scores[0]))
    return History(frames=[ScoreFrame(since=now, until=now, ranks=ranks, scores=bands, worst=worst)])


def extend(history: History, later: History) -> History:
    """Return `history` followed by `later`, thinned to fit. Incidents that no longer fit are added to the totals."""
    incidents = history.with_incidents(later.incidents)
    kept = _newest_that_fit(incidents) if later.incidents else incidents
    dropped = incidents[: len(incidents) - len(kept)]
    totals = [IncidentTotal(kind=each.kind, count=1, downtime_seconds=each.downtime_seconds or 0) for each in dropped]
    return History(
        points=_thin_points(history.points + later.points),
        frames=_thin_frames(history.frames + later.frames),
        incidents=kept,
        earlier_incidents=_sum_by_kind([*history.earlier_incidents, *later.earlier_incidents, *totals]),
    )


def _whole_step_scores(assessment: Assessment) -> Sequence[RankScore]:
    """Score the ranks by whole steps where possible: the lowest score of many short sections is mostly noise."""
    seconds = [assessment.compute_seconds.get(each.rank, 0.0) for each in assessment.scores]
    if (fastest := min(seconds)) <= 0 or assessment.thresholds.relative is None:
        return assessment.scores
    return [
        RankScore(each.rank, each.node, each.section, relative=round(fastest / own, 3))
        for each, own in zip(assessment.scores, seconds, strict=True)
    ]


def _percent(score: RankScore | Score) -> int:
    return round(100 * lowest(score))


def _newest_that_fit(incidents: Sequence[Incident]) -> list[Incident]:
    newest = incidents[-MAX_INCIDENTS:]
    totals = itertools.accumulate(len(each.model_dump_json().encode()) for each in reversed(newest))
    return list(newest[len(newest) - sum(total <= _MAX_INCIDENT_BYTES for total in totals) :])


def _sum_by_kind(totals: Iterable[IncidentTotal]) -> list[IncidentTotal]:
    sums: dict[str, IncidentTotal] = {}
    for each in totals:
        total = sums.setdefault(each.kind, IncidentTotal(kind=each.kind))
        total.count += each.count
        total.downtime_seconds = round(total.downtime_seconds + each.downtime_seconds, 3)
    return list(sums.values())


def _slice_of(time: float, first: float, last: float, slices: int) -> int:
    return max(0, min(slices - 1, int((time - first) / (last - first) * slices))) if last > first else 0


def _thin_points(points: list[ProgressPoint]) -> list[ProgressPoint]:
    if len(points) <= MAX_POINTS:
        return points
    first, last = points[0], points[-1]
    by_slice = {_slice_of(each.time, first.time, last.time, MAX_POINTS * 3 // 4): each for each in points[1:]}
    return [first, *by_slice.values()]


def _thin_frames(frames: list[ScoreFrame]) -> list[ScoreFrame]:
    if len(frames) <= MAX_FRAMES:
        return frames
    by_slice: dict[int, list[ScoreFrame]] = {}
    for each in frames:
        by_slice.setdefault(_slice_of(each.since, frames[0].since, frames[-1].since, MAX_FRAMES // 2), []).append(each)
    return [reduce(_merge_frames, neighbours) for neighbours in by_slice.values()]


def _merge_frames(earlier: ScoreFrame, later: ScoreFrame) -> ScoreFrame:
    """Merge two frames, at the larger of their sizes. The lowest scores stay, or a straggler would fade with age."""
    larger, other = (earlier, later) if earlier.ranks >= later.ranks else (later, earlier)
    scores = list(larger.scores)
    for band, score in enumerate(other.scores):
        place = band if other.ranks == larger.ranks else _first_rank(other, band) * len(scores) // larger.ranks
        scores[place] = min((each for each in (scores[place], score) if each != NO_SCORE), default=NO_SCORE)
    worst = min(earlier.worst, later.worst, key=_percent)
    return ScoreFrame(since=earlier.since, until=later.until, ranks=larger.ranks, scores=scores, worst=worst)


def _first_rank(frame: ScoreFrame, band: int) -> int:
    return -(-band * frame.ranks // len(frame.scores))
