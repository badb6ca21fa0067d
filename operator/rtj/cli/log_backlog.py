"""The past lines of several pods, held until they can be put in order."""

from collections import deque
from collections.abc import Iterable

from rtj.errors import RtjError
from rtj.report.log_filter import LogEntry

MAX_MEBIBYTES = 1024
_BYTES_AROUND_A_LINE = 200


class Backlog:
    def __init__(self, tail: int) -> None:
        """A negative `tail` keeps all."""
        self._tail = tail
        self._logs: list[deque[LogEntry]] = []
        self._bytes = 0
        self.is_empty = True

    def add(self, entries: Iterable[LogEntry]) -> None:
        """Take one pod's log. Its times can run backwards, and its own order is the true one."""
        latest, log = 0.0, deque[LogEntry]()
        self._logs.append(log)
        for entry in entries:
            latest, self.is_empty = max(latest, entry.time), False
            log.append(entry._replace(time=latest))
            self._bytes += _size(entry)
            if 0 <= self._tail < len(log):
                self._bytes -= _size(log.popleft())
            if self._bytes > MAX_MEBIBYTES << 20:
                raise RtjError(
                    f"These logs take more than the limit of {MAX_MEBIBYTES:,} MiB to put in order: "
                    "ask for less with --tail, --rank or --attempt."
                )

    def merged_with(self, notices: Iterable[LogEntry]) -> list[LogEntry]:
        entries = sorted([*(entry for log in self._logs for entry in log), *notices], key=lambda entry: entry.time)
        return entries if self._tail < 0 else entries[max(0, len(entries) - self._tail) :]


def _size(entry: LogEntry) -> int:
    return len(entry.line.text) + _BYTES_AROUND_A_LINE
