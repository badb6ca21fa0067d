"""Joins a job's status and its history into one record of the whole run, from which every chart is drawn."""

from dataclasses import dataclass
from typing import Self

from rtj.api.history import History, IncidentTotal, ProgressPoint, ScoreFrame
from rtj.api.status import Incident, IncidentKind
from rtj.cluster.jobs import Job
from rtj.report.incidents import Explanation, explain

# The singular and the plural.
KIND_NAMES = {
    IncidentKind.CRASH: ("crash", "crashes"),
    IncidentKind.HANG: ("hang", "hangs"),
    IncidentKind.PREEMPTION: ("preemption", "preemptions"),
    IncidentKind.NODE_LOST: ("lost node", "lost nodes"),
    IncidentKind.NODE_UNHEALTHY: ("faulty node", "faulty nodes"),
    IncidentKind.STRAGGLER: ("slow rank", "slow ranks"),
    IncidentKind.RESCALE: ("resize", "resizes"),
}


@dataclass(frozen=True)
class NumberedIncident:
    """An incident with its number on the page and its explanation."""

    number: int  # from 1, including the earlier incidents of which only a count is left
    incident: Incident
    explanation: Explanation

    @property
    def anchor(self) -> str:
        return f"incident-{self.number}"

    @property
    def downtime(self) -> float:
        return self.incident.downtime_seconds or 0.0


@dataclass(frozen=True)
class JobRecord:
    """A job's run from `start` to `end`. `earlier` counts the incidents that the history no longer holds in full."""

    job: Job
    start: float
    end: float
    points: list[ProgressPoint]  # empty without a history
    frames: list[ScoreFrame]
    entries: list[NumberedIncident]
    earlier: list[IncidentTotal]
    seconds: dict[str, float]  # status.seconds, up to the end

    @classmethod
    def of(cls, job: Job, history: History, now: float) -> Self:
        status = job.status
        points = sorted(history.points, key=lambda point: point.time)
        seconds, latest = dict(status.seconds or ()), status.update_time
        if latest and status.time_cursor and not status.live and now > latest:  # an idle job's status is not rewritten
            seconds[status.time_cursor.bucket] = seconds.get(status.time_cursor.bucket, 0.0) + now - latest
            latest = now
        if points and latest and latest > points[-1].time:  # the status is newer than the history
            points.append(
                ProgressPoint(time=latest, attempt=status.attempt, replicas=status.replicas, step=status.step)
            )
        frames = sorted((each for each in history.frames if each.scores and each.ranks > 0), key=lambda f: f.since)
        incidents = history.with_incidents(status.incidents)
        first = 1 + sum(each.count for each in history.earlier_incidents)
        times = [
            *(each.time for each in points),
            *(each.time for each in incidents),
            *(time for each in frames for time in (each.since, each.until)),
            *(time for time in (status.start_time, status.completion_time or latest) if time),
        ]
        start = min(times, default=now)
        end = max(status.completion_time or max(times, default=now), start)
        entries = [NumberedIncident(number, each, explain(each)) for number, each in enumerate(incidents, start=first)]
        return cls(job, start, end, points, frames, entries, history.earlier_incidents, seconds)

    @property
    def earlier_count(self) -> int:
        return sum(each.count for each in self.earlier)

    @property
    def is_resized(self) -> bool:
        return len({point.replicas for point in self.points if point.replicas}) > 1

    def costliest(self, most: int) -> list[NumberedIncident]:
        return sorted((each for each in self.entries if each.downtime), key=lambda each: -each.downtime)[:most]


def count_kind(number: int, kind: IncidentKind) -> str:
    """Return a count such as "2 crashes" that won't be broken across lines."""
    return f"{number:,}\N{NO-BREAK SPACE}{KIND_NAMES[kind][number != 1]}"
