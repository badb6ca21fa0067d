"""Decides which lines of a pod's log belong to which rank and attempt, and formats incidents as lines of the log.

The supervisor writes a marker line at the start of each attempt, with the pod's node rank and number of ranks. Within a
pod, ranks can be told apart only if their lines are tagged. `trainer_sidecar.protocol.log_lines` has both formats.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from rtj.api.model import format_time
from rtj.api.status import Incident, IncidentKind
from rtj.cluster.pods import Pod
from rtj.report.incidents import explain
from rtj.report.job_view import JobView
from rtj.text import Line, Tone, last_redraw
from trainer_sidecar.protocol import log_lines
from trainer_sidecar.protocol.launching import LauncherKind

_RTJ_PREFIX = "rtj: "


@dataclass(frozen=True)
class LogQuery:
    """The lines that `rtj logs` was asked for."""

    rank: int | None  # None for all ranks
    attempt: int | None = None
    every_culprit: bool = False  # show an incident's evidence even if its culprit is another rank
    timestamps: bool = False


class LogEntry(NamedTuple):
    time: float
    line: Line


class PodLogFilter:
    """Filters one pod's log, line by line. The pod may have had another node rank in each attempt."""

    def __init__(self, query: LogQuery, pod: Pod, view: JobView, ranks_per_pod: int) -> None:
        self._query, self._pod, self._view = query, pod, view
        self._start: log_lines.AttemptMarker | None = None
        self._ranks_per_pod = ranks_per_pod
        self._is_mpi = view.job.spec.launcher.kind is LauncherKind.MPI  # pod 0 then has every rank's output
        self._ranks_by_attempt: dict[int, range] = {}
        self.is_mixed = False  # whether it has returned lines that may be another rank's

    def has_shown(self, attempt: int, rank: int) -> bool:
        """Return whether this log has shown the output of `rank` in `attempt`."""
        is_wanted = self._query.rank in (None, rank)
        return (
            is_wanted
            and attempt in self._ranks_by_attempt
            and (self._is_mpi or rank in self._ranks_by_attempt[attempt])
        )

    def filter_line(self, time: float, text: str) -> LogEntry | None:
        """Return the next line of the log as it should be printed, or None if the query excludes it."""
        self._start = start = log_lines.parse_marker(text) or self._start
        # Lines before the first marker are from the pod's startup, or from a log whose beginning was rotated away.
        attempt = start.attempt if start else max(self._pod.first_attempt, self._view.attempt_at(time))
        node_rank = start.node_rank if start and start.node_rank is not None else self._pod.node_rank
        size = start.ranks if start and start.ranks else self._ranks_per_pod
        ranks, wanted = range(node_rank * size, (node_rank + 1) * size), self._query.rank
        if self._query.attempt not in (None, attempt) or not (wanted is None or self._is_mpi or wanted in ranks):
            return None
        self._ranks_by_attempt[attempt] = ranks
        rank, text = log_lines.split_rank_tag(text)
        text = last_redraw(text)
        is_separable = size == 1 or (
            start.is_tagged if start else self._view.job.spec.launcher.kind is not LauncherKind.PROCESS
        )
        if rank is None and is_separable and not self._is_mpi and _RTJ_PREFIX not in text:
            rank = ranks[0]
        if wanted is None:
            whose = f"[pod{node_rank}]: " if rank is None else log_lines.rank_tag(rank)
            text = log_lines.rank_tag(ranks[0]) + text if size == 1 and not self._is_mpi else whose + text
        elif rank not in (None, wanted):
            return None
        self.is_mixed |= wanted is not None and rank is None and _RTJ_PREFIX not in text
        return _entry(self._query, time, text)


def incident_entries(query: LogQuery, incident: Incident, attempt: int, is_in_the_log: bool) -> Iterator[LogEntry]:
    """Yield an incident's headline, and its evidence unless that `is_in_the_log`. A stack never is."""
    if query.attempt not in (None, attempt):
        return
    explanation = explain(incident)
    yield _entry(
        query, incident.time, f"{_RTJ_PREFIX}{explanation.title} in attempt {attempt}. {explanation.what}", Tone.WARNING
    )
    is_stack = incident.kind is IncidentKind.HANG
    if (
        explanation.evidence
        and (query.every_culprit or query.rank == incident.rank)
        and (is_stack or not is_in_the_log)
    ):
        whose = "the" if incident.rank is None else f"rank {incident.rank}'s"
        yield _entry(
            query, incident.time, f"{_RTJ_PREFIX}{whose} {'stack' if is_stack else 'last lines'}:", Tone.WARNING
        )
        yield from (_entry(query, incident.time, f"| {line}") for line in explanation.evidence.split("\n"))


def _entry(query: LogQuery, time: float, text: str, tone: Tone = Tone.PLAIN) -> LogEntry:
    return LogEntry(time, Line(f"{format_time(time)} {text}" if query.timestamps else text, tone))
