"""The marks in a pod's log by which `rtj logs` tells attempts and ranks apart.

A pod's first rank is never tagged, so whatever parses rank 0's output finds it as it was written.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

TAG_RANKS_ENV = "RTJ_TAG_RANKS"  # only if "true", since something may parse the lines as they were written

_START = re.compile(
    r"rtj: attempt (?P<attempt>\d{1,9}): (?:starting (?P<ranks>\d{1,9}) rank\(s\) \w+|running .{1,80}?)"
    r"(?: as node rank (?P<node_rank>\d{1,9}))?(?P<tagged>; untagged lines are rank \d+'s)?$"
)
_TAG = re.compile(r"\[rank(\d{1,9})\]: ?|\[\d+,(\d{1,9})\]<std(?:out|err)>:")  # as torch, and mpirun --tag-output


@dataclass(frozen=True)
class AttemptMarker:
    attempt: int
    ranks: int | None  # unknown where the command starts them itself
    node_rank: int | None  # unknown in pods of earlier releases
    is_tagged: bool


def ranks_marker(attempt: int, ranks: int, node_rank: int, is_warm: bool, is_tagged: bool) -> str:
    text = f"attempt {attempt}: starting {ranks} rank(s) {'warm' if is_warm else 'cold'} as node rank {node_rank}"
    return f"{text}; untagged lines are rank {node_rank * ranks}'s" if is_tagged else text


def command_marker(attempt: int, node_rank: int) -> str:
    return f"attempt {attempt}: running the command as node rank {node_rank}"


def parse_marker(line: str) -> AttemptMarker | None:
    """It may follow the unfinished last line of a rank that was killed."""
    if not (match := _START.search(line)):
        return None
    ranks, node_rank = (None if match[name] is None else int(match[name]) for name in ("ranks", "node_rank"))
    return AttemptMarker(int(match["attempt"]), ranks, node_rank, bool(match["tagged"]))


def rank_tag(rank: int) -> str:
    return f"[rank{rank}]: "


def split_rank_tag(line: str) -> tuple[int | None, str]:
    match = _TAG.match(line)
    return (int(match[1] or match[2]), line[match.end() :]) if match else (None, line)
