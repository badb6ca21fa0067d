"""`rtj stragglers`: reads recorded timings from a CSV file, and prints the straggler detector's verdict.

The reader accepts what programs write and what spreadsheets save: several delimiters, a title above the header,
repeated headers, decimal commas and grouped digits. It refuses a number that could be read in two ways.
"""

import csv
import json
import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from pathlib import Path
from typing import overload

from rtj.cli import inputs
from rtj.policy.assessment import SlowRank, SlowReason, StragglerVerdict
from rtj.policy.stragglers.detector import MIN_STEPS, RecordedStep
from rtj.text import plural

MAX_MEBIBYTES = 256

_COLUMNS = ("step", "rank", "node", "seconds")
_DELIMITERS = ",;\t|"
_HEADER_WITHIN_ROWS = 20
_EXACT_DIGITS = 16  # of a float
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")

_Row = tuple[int, list[str]]
"""A line number, and the cells."""

_MAX_LISTED = 8
_WHY = {
    SlowReason.GOT_SLOWER: "It got slower and stayed so, while the other nodes did not.",
    SlowReason.GOT_SLOWER_WITH_OTHERS: "It got slower and stayed so. Another node did too, so look for a shared cause.",
    SlowReason.STAYS_WITH_NODE: "The slowness stayed with the node when its ranks changed.",
    SlowReason.STANDS_OUT: "No pattern across ranks explains it. Swap its ranks with another node's to be sure.",
    SlowReason.STAGE: "They form a regular set, as the ranks of a heavier pipeline stage do.",
    SlowReason.STAGE_OR_NODE: "That fits a heavier pipeline stage. If the job has none, swap ranks to test the node.",
    SlowReason.SHARED: "Too many ranks are equally slow for faults to explain it.",
    SlowReason.FOLLOWS_RANK: "The slowness followed the rank from one node to another.",
}


class BadTimingsError(Exception):
    """The file can't be used. The message is one sentence for whoever made it."""


class _Steps(Sequence[RecordedStep]):
    """The file's steps in compact arrays: 24 bytes a row, a tenth of what objects take. A `Step` is built on access."""

    def __init__(self, rows: Iterable[tuple[int, int, int, str, float]]) -> None:
        """Each row is a line number, a step, a rank, a node and the seconds."""
        places: dict[tuple[int, str], int] = {}
        self._lines, self._places, self._seconds = array("I"), array("I"), array("d")
        numbers = array("d")
        for line, step, rank, node, seconds in rows:
            self._lines.append(line)
            numbers.append(step)
            self._places.append(places.setdefault((rank, node), len(places)))
            self._seconds.append(seconds)
        self._ranks_and_nodes = list(places)
        self._order = order = _order_of(numbers)
        starts = (at for at in range(len(order)) if at == 0 or numbers[order[at]] != numbers[order[at - 1]])
        self._starts = array("I", starts)
        self._starts.append(len(order))
        if clash := min(filter(None, map(self._first_clash, range(len(self)))), default=None):
            row, rank = clash
            raise _bad_line(self._lines[row], f"rank {rank} already has a different row for step {numbers[row]:.0f}")

    def __len__(self) -> int:
        return len(self._starts) - 1

    @overload
    def __getitem__(self, index: int) -> RecordedStep: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[RecordedStep]: ...
    def __getitem__(self, index: int | slice) -> RecordedStep | Sequence[RecordedStep]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        return {rank: timing for _, rank, timing in self._rows_of(range(len(self))[index])}

    def _rows_of(self, index: int) -> Iterator[tuple[int, int, tuple[str, float]]]:
        for row in self._order[self._starts[index] : self._starts[index + 1]]:
            rank, node = self._ranks_and_nodes[self._places[row]]
            yield row, rank, (node, self._seconds[row])

    def _first_clash(self, index: int) -> tuple[int, int] | None:
        """Return the first row, and its rank, that contradicts an earlier row of the same step and rank."""
        step: dict[int, tuple[str, float]] = {}
        rows = self._rows_of(index)
        return next(((row, rank) for row, rank, timing in rows if step.setdefault(rank, timing) != timing), None)


def _order_of(numbers: Sequence[float]) -> Sequence[int]:
    """Return the row indices sorted by step. The rows of one step stay in the file's order."""
    rows = range(len(numbers))
    if all(earlier <= later for earlier, later in pairwise(numbers)):
        return rows
    places, place = Counter(numbers), 0  # a counting sort, which makes no object for each row
    for number in sorted(places):
        places[number], place = place, place + places[number]
    order = array("I", [0]) * len(rows)
    for row, number in enumerate(numbers):
        order[places[number]] = row
        places[number] += 1
    return order


def read_steps(path: Path) -> Sequence[RecordedStep]:
    """Return the file's steps, in the order of their numbers."""
    try:
        text = inputs.read_text(path, MAX_MEBIBYTES, errors="backslashreplace")
    except inputs.TooLongError as error:
        raise BadTimingsError(f"{path} is {error}: keep only the steps around the slowdown.") from None
    except OSError as error:
        raise BadTimingsError(f"Can't read {path}: {error.strerror}.") from None
    try:
        return _Steps(_timings(text))
    except BadTimingsError as error:
        raise BadTimingsError(f"{path}, {error}") from None


def _timings(text: str) -> Iterator[tuple[int, int, int, str, float]]:
    decimal = _decimal_mark(_table(text))
    for line, cells in _table(text):
        for column, cell in zip(_COLUMNS, cells, strict=True):
            if not cell:
                raise _bad_line(line, f"{column} is empty")
        step, rank = _whole_number(line, "step", cells[0], decimal), _whole_number(line, "rank", cells[1], decimal)
        seconds = _number(cells[3], decimal)
        if not 0 < seconds < math.inf:
            raise _bad_line(line, f"seconds must be a number above 0, such as 1{decimal}5, not {cells[3][:40]!r}")
        yield line, step, rank, cells[2], seconds


def _table(text: str) -> Iterator[_Row]:
    """Yield the rows below the header, each with only the `_COLUMNS`, in that order."""
    delimiter, header_line, header = _header(text)
    if missing := [column for column in _COLUMNS if column not in header]:
        raise _bad_line(
            header_line, f"expected a header with step, rank, node and seconds, but it has no {missing[0]!r}"
        )
    if repeated := [column for column in _COLUMNS if header.count(column) > 1]:
        raise _bad_line(header_line, f"the header has {repeated[0]!r} twice")
    places = [header.index(column) for column in _COLUMNS]
    is_empty, last = True, max(places)
    for line, cells in _rows(text, delimiter):
        if line <= header_line or (not cells[0].isdecimal() and _names(cells) == header):
            continue
        if any(cells[len(header) :]) or len(cells) <= last:
            raise _bad_line(line, f"the header has {len(header)} fields, but this row has {len(cells)}")
        is_empty = False
        yield line, [cells[place] for place in places]
    if is_empty:
        raise _bad_line(header_line, "no timings follow the header")


def _header(text: str) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and names of the header: the early row with the most of the `_COLUMNS`."""
    candidates = [
        (delimiter, line, _names(cells))
        for delimiter in _DELIMITERS
        for _, (line, cells) in zip(range(_HEADER_WITHIN_ROWS), _rows(text, delimiter), strict=False)
    ]
    return max(candidates, key=lambda each: len(set(each[2]) & set(_COLUMNS)), default=(",", 1, []))


def _rows(text: str, delimiter: str) -> Iterator[_Row]:
    lines = (found[0] for found in _LINE.finditer(text))  # a StringIO would take four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise _bad_line(line, "this is not CSV text, or a quote is never closed") from None


def _names(cells: list[str]) -> list[str]:
    return [cell.lstrip("\ufeff").lower() for cell in cells]


def _decimal_mark(rows: Iterable[_Row]) -> str:
    """Return the decimal mark that most of the times use. A file has only one, so the other is for grouping."""
    ends = ((cells[3].rfind(","), cells[3].rfind(".")) for _, cells in rows)
    return "," if sum((comma > point) - (point > comma) for comma, point in ends) > 0 else "."


def _whole_number(line: int, column: str, cell: str, decimal: str) -> int:
    if cell.isdecimal() and len(cell) < _EXACT_DIGITS:
        return int(cell)
    number = _number(re.sub(r"^([1-9]\d{0,2})[.,](?!000)(\d{3})$", r"\1\2", cell), decimal, grouped=True)
    if not (number >= 0 and number.is_integer()):
        raise _bad_line(line, f"{column} must be a whole number from 0 up, not {cell[:40]!r}")
    return int(number)


def _number(cell: str, decimal: str, grouped: bool = False) -> float:
    """Parse a number, or return NaN. A time such as 1,234 in a file with decimal points is ambiguous, and refused."""
    other = "." if decimal == "," else ","
    if not cell.isdecimal() and (grouped or decimal in cell):
        cell = re.sub(rf"(?<=\d)[{other}\s'\u2019](?=\d{{3}}(?!\d))", "", cell)
    try:
        return math.nan if other in cell else float(cell.replace(",", "."))
    except ValueError:
        return math.nan


def _bad_line(line: int, problem: str) -> BadTimingsError:
    return BadTimingsError(f"line {line}: {problem}.")


def as_json(verdict: StragglerVerdict) -> str:
    suspects, workload = ([slow.rank for slow in ranks] for ranks in (verdict.suspects, verdict.workload))
    return json.dumps({"suspects": suspects, "workload": workload})


def as_text(verdict: StragglerVerdict, steps: Sequence[RecordedStep]) -> str:
    ranks = {rank for step in steps for rank in step}
    lines = [f"Read {plural(len(steps), 'step')} of {plural(len(ranks), 'rank')}."]
    if len(steps) < MIN_STEPS or len(ranks) < 2:
        return f"{lines[0]} That is too little to judge: it takes {MIN_STEPS} steps of 2 ranks."
    for group in _groups(verdict.suspects, by_node=True):
        lines += [f"Suspect {group[0].node}: {_speed(group)}.", f"  {_WHY[group[0].reason]}"]
    for group in _groups(verdict.workload, by_node=False):
        lines += [f"The workload: {_speed(group)}.", f"  {_WHY[group[0].reason]}"]
    if not verdict.suspects:
        lines.append("No node is suspect." if verdict.workload else "No rank is persistently slower than the others.")
    return "\n".join(lines)


def _groups(ranks: Sequence[SlowRank], by_node: bool) -> Iterator[list[SlowRank]]:
    groups: dict[tuple[str, SlowReason], list[SlowRank]] = {}
    for slow in ranks:
        groups.setdefault((slow.node if by_node else "", slow.reason), []).append(slow)
    return iter(groups.values())


def _speed(group: list[SlowRank]) -> str:
    who = f"rank {group[0].rank} runs" if len(group) == 1 else f"ranks {_listed([each.rank for each in group])} run"
    if all(each.reason.is_change or each.individual < each.relative for each in group):
        scores, whose = [each.individual for each in group], "its earlier" if len(group) == 1 else "their earlier"
    else:
        scores, whose = [each.relative for each in group], "the fastest rank's"
    lowest, highest = f"{min(scores):.0%}", f"{max(scores):.0%}"
    return f"{who} at {lowest if lowest == highest else f'{lowest} to {highest}'} of {whose} speed"


def _listed(ranks: list[int]) -> str:
    """Write ranks as in "0 to 3, 8 and 9"."""
    parts = []
    for _, pairs in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    if len(parts) > _MAX_LISTED:
        return f"{', '.join(parts[:_MAX_LISTED])} and more ({len(ranks)} in all)"
    return f"{', '.join(parts[:-1])} and {parts[-1]}" if len(parts) > 1 else parts[0]
