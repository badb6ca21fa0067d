"""Which lines of a pod's log belong to which rank and attempt, and how incidents appear among them."""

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
    rank: int | None  # None is all
    attempt: int | None = None
    every_culprit: bool = False  # also the last lines of other ranks
    timestamps: bool = False


class LogEntry(NamedTuple):
    time: float
    line: Line


class PodLogFilter:
    """Follows one pod's log through its attempts, in each of which it may have had another node rank."""

    def __init__(self, wish: LogQuery, pod: Pod, case: JobView, ranks_per_pod: int) -> None:
        self._wish, self._pod, self._case = wish, pod, case
        self._start: log_lines.AttemptMarker | None = None
        self._ranks_per_pod = ranks_per_pod
        self._is_mpi = case.job.spec.launcher.kind is LauncherKind.MPI  # whose first pod has the output of all
        self._spans: dict[int, range] = {}  # by attempt: the ranks that the pod had
        self.is_mixed = False  # it has let through lines that may be other ranks'

    def has_shown(self, attempt: int, rank: int) -> bool:
        is_wanted = self._wish.rank in (None, rank)
        return is_wanted and attempt in self._spans and (self._is_mpi or rank in self._spans[attempt])

    def sift(self, time: float, text: str) -> LogEntry | None:
        self._start = start = log_lines.parse_marker(text) or self._start
        # Before the first mark comes the pod's own start, or whatever the kubelet has left of a long log.
        attempt = start.attempt if start else max(self._pod.first_attempt, self._case.attempt_at(time))
        node_rank = start.node_rank if start and start.node_rank is not None else self._pod.node_rank
        size = start.ranks if start and start.ranks else self._ranks_per_pod
        ranks, wanted = range(node_rank * size, (node_rank + 1) * size), self._wish.rank
        if self._wish.attempt not in (None, attempt) or not (wanted is None or self._is_mpi or wanted in ranks):
            return None
        self._spans[attempt] = ranks
        rank, text = log_lines.split_rank_tag(text)
        text = last_redraw(text)
        is_apart = size == 1 or (
            start.is_tagged if start else self._case.job.spec.launcher.kind is not LauncherKind.PROCESS
        )
        if rank is None and is_apart and not self._is_mpi and _RTJ_PREFIX not in text:
            rank = ranks[0]
        if wanted is None:
            whose = f"[pod{node_rank}]: " if rank is None else log_lines.rank_tag(rank)
            text = log_lines.rank_tag(ranks[0]) + text if size == 1 and not self._is_mpi else whose + text
        elif rank not in (None, wanted):
            return None
        self.is_mixed |= wanted is not None and rank is None and _RTJ_PREFIX not in text
        return _entry(self._wish, time, text)


def incident_entries(wish: LogQuery, incident: Incident, attempt: int, is_in_the_log: bool) -> Iterator[LogEntry]:
    """A stack is never in the log."""
    if wish.attempt not in (None, attempt):
        return
    words = explain(incident)
    yield _entry(wish, incident.time, f"{_RTJ_PREFIX}{words.title} in attempt {attempt}. {words.what}", Tone.WARY)
    is_stack = incident.kind is IncidentKind.HANG
    if words.evidence and (wish.every_culprit or wish.rank == incident.rank) and (is_stack or not is_in_the_log):
        whose = "the" if incident.rank is None else f"rank {incident.rank}'s"
        yield _entry(wish, incident.time, f"{_RTJ_PREFIX}{whose} {'stack' if is_stack else 'last lines'}:", Tone.WARY)
        yield from (_entry(wish, incident.time, f"| {line}") for line in words.evidence.split("\n"))


def _entry(wish: LogQuery, time: float, text: str, tone: Tone = Tone.PLAIN) -> LogEntry:
    return LogEntry(time, Line(f"{format_time(time)} {text}" if wish.timestamps else text, tone))
