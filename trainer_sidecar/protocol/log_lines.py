"""The markers in a pod's log by which `rtj logs` tells attempts and ranks apart.

The supervisor logs a marker as it starts an attempt. Each kind of marker has one template here, from which it is both
written and parsed. `rtj logs` also reads the pods of earlier releases, so add a template instead of rewording one.

With `TAG_RANKS_ENV`, each line of a rank starts with the rank's tag. A pod's first rank is never tagged, so that a tool
that parses the output of rank 0 finds it as it was written.
"""

from __future__ import annotations

import re
import string
from dataclasses import dataclass

PREFIX = "rtj: "  # of each line that the supervisor logs
TAG_RANKS_ENV = "RTJ_TAG_RANKS"  # off unless "true", since a tool may parse the lines as they were written

_RANKS = "attempt {attempt}: starting {ranks} rank(s) {mode} as node rank {node_rank}"
_TAGGED_RANKS = _RANKS + "; untagged lines are rank {first_rank}'s"
_COMMAND = "attempt {attempt}: running the command as node rank {node_rank}"
_MPIRUN = "attempt {attempt}: running mpirun with {slots} slot(s) on {pods} pod(s)"  # only node rank 0 runs it

_TAG = re.compile(r"\[rank(\d{1,9})\]: ?|\[\d+,(\d{1,9})\]<std(?:out|err)>:")  # as torch, and mpirun --tag-output


@dataclass(frozen=True)
class AttemptMarker:
    attempt: int
    ranks: int | None  # in the pod; None if the command starts them itself
    node_rank: int
    is_tagged: bool


def ranks_marker(attempt: int, ranks: int, node_rank: int, is_warm: bool, is_tagged: bool) -> str:
    template, mode = _TAGGED_RANKS if is_tagged else _RANKS, "warm" if is_warm else "cold"
    return template.format(attempt=attempt, ranks=ranks, mode=mode, node_rank=node_rank, first_rank=node_rank * ranks)


def command_marker(attempt: int, node_rank: int) -> str:
    return _COMMAND.format(attempt=attempt, node_rank=node_rank)


def mpirun_marker(attempt: int, slots: int, pods: int) -> str:
    return _MPIRUN.format(attempt=attempt, slots=slots, pods=pods)


def _pattern_of(template: str) -> re.Pattern[str]:
    pattern = re.escape(PREFIX)
    for literal, name, _, _ in string.Formatter().parse(template):
        pattern += re.escape(literal)
        if name:
            pattern += r"(?P<mode>\w+)" if name == "mode" else rf"(?P<{name}>\d{{1,9}})"
    return re.compile(pattern + "$")


_PATTERNS = [_pattern_of(template) for template in (_RANKS, _TAGGED_RANKS, _COMMAND, _MPIRUN)]


def parse_marker(line: str) -> AttemptMarker | None:
    """Return the marker that `line` ends with. The unfinished last line of a killed rank may come before it."""
    if PREFIX not in line:  # nearly all lines
        return None
    for pattern in _PATTERNS:
        if match := pattern.search(line):
            fields = match.groupdict()
            ranks = int(fields["ranks"]) if "ranks" in fields else None
            return AttemptMarker(int(fields["attempt"]), ranks, int(fields.get("node_rank", 0)), "first_rank" in fields)
    return None


def rank_tag(rank: int) -> str:
    return f"[rank{rank}]: "


def split_rank_tag(line: str) -> tuple[int | None, str]:
    """Return the rank that `line` is tagged with, if any, and the rest of the line."""
    match = _TAG.match(line)
    return (int(match[1] or match[2]), line[match.end() :]) if match else (None, line)
