"""Classifies a failed rank by its exit code and the end of its stderr, by the table in `errorPatterns.yaml`."""

from collections.abc import Mapping
from enum import StrEnum

from rtj.api.model import Json
from rtj.api.status import Cause
from rtj.cluster.tables import Pattern, TableRow, load_table

_MAX_TAIL_CHARACTERS = 8192  # more than a supervisor or a kubelet sends


class FailureRole(StrEnum):
    """Whether a rank caused the failure or only lost a peer. Ranks are suspected in this order."""

    CULPRIT = "Culprit"
    UNCLEAR = "Unclear"
    VICTIM = "Victim"


class ErrorPattern(TableRow):
    patterns: tuple[Pattern, ...] = ()
    exit_codes: tuple[int, ...] = ()
    role: FailureRole
    cause: Cause = Cause.UNKNOWN
    advice: str = ""


_ANY_OTHER_ERROR = ErrorPattern(role=FailureRole.CULPRIT, cause=Cause.CODE)


class ErrorPatternTable:
    def __init__(self, overrides: Mapping[str, Json] | None = None) -> None:
        self.rows = load_table("errorPatterns", ErrorPattern, overrides or {})

    def classify(self, exit_code: int | None, log_tail: str) -> ErrorPattern:
        """Return the first row that matches. Only the last traceback counts: the rank may have survived others."""
        last_error = log_tail[-_MAX_TAIL_CHARACTERS:].rpartition("Traceback (most recent call last)")[2]
        for row in self.rows.values():
            if exit_code in row.exit_codes or any(pattern.search(last_error) for pattern in row.patterns):
                return row
        return _ANY_OTHER_ERROR
