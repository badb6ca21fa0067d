"""Formats text for people: durations, times, counted nouns, lists and tables.

`safe` makes text that comes from a job harmless to a terminal.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

_COLOURS = re.compile(r"\x1b\[[0-9;:]*m|\x1b\[[0-9]*[AK]")  # what loggers and progress bars write
# Control characters other than tab and newline, characters that reorder or hide text, line separators, lone
# surrogates, and tag characters.
_UNSAFE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f\ud800-\udfff\ufeff"
    r"\U000e0000-\U000e007f]"
)
_MAX_CLAUSE_CHARACTERS = 400
_MAX_LISTED = 6


class Tone(Enum):
    """How a line is emphasised. `rtj.cli.output` chooses the colours."""

    PLAIN = auto()
    STRONG = auto()
    FAINT = auto()
    GOOD = auto()
    WARNING = auto()
    BAD = auto()


class Line(NamedTuple):
    """One line of output."""

    text: str = ""
    tone: Tone = Tone.PLAIN
    indent: int | None = None  # of its continuation lines; None if it must not be wrapped


def safe(text: str) -> str:
    """Remove colour codes, and escape all else that a terminal would act on. Newlines stay. HTML is not escaped."""
    text = _COLOURS.sub("", text).replace("\r\n", "\n")
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    """Return `safe(text)` with each run of whitespace turned into one space."""
    return " ".join(safe(text).split())


def last_redraw(line: str) -> str:
    """Return the text after the last carriage return, which is what a terminal shows of a progress bar."""
    return line.rstrip("\r").rpartition("\r")[2]


def clause(text: str) -> str:
    """Shorten another program's message to one line without a full stop, to go inside a sentence."""
    text = one_line(text).rstrip(".")
    return text if len(text) <= _MAX_CLAUSE_CHARACTERS else f"{text[:_MAX_CLAUSE_CHARACTERS]}..."


def duration(seconds: float) -> str:
    """Format seconds as in 0.25 s, 4.2 s, 42 s, 3 min 5 s, 2 h 10 min or 3 d 4 h."""
    if seconds < 9.95:
        return f"{max(0.0, round(seconds, 3)):.2g} s"
    for limit, small_seconds, ratio, large, small in ((3600, 1, 60, "min", "s"), (86400, 60, 60, "h", "min")):
        if (units := round(seconds / small_seconds)) * small_seconds < limit:
            return _in_units(units, ratio, large, small)
    return _in_units(round(seconds / 3600), 24, "d", "h")


def local_time(time: float, now: float) -> str:
    """Format a time in the user's time zone, with the day unless it is today."""
    then, today = datetime.fromtimestamp(time), datetime.fromtimestamp(now)
    return f"{then:%H:%M:%S}" if then.date() == today.date() else f"{then:%b} {then.day} {then:%H:%M:%S}"


def sentence(text: str) -> str:
    """Capitalise `text` and add a full stop."""
    return f"{text[:1].upper()}{text[1:]}." if text else ""


def listing(items: Sequence[str], conjunction: str = "and") -> str:
    """Join items as in "a, b and c". A long list ends with "and 3 more"."""
    if len(items) > _MAX_LISTED:
        items = [*items[: _MAX_LISTED - 1], f"{len(items) - _MAX_LISTED + 1:,} more"]
    return f"{', '.join(items[:-1])} {conjunction} {items[-1]}" if len(items) > 1 else "".join(items)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align columns as kubectl does. The first row is the header, if there is one."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _in_units(units: int, ratio: int, large: str, small: str) -> str:
    return " ".join(
        f"{number} {unit}" for number, unit in zip(divmod(units, ratio), (large, small), strict=True) if number
    )


def plural(number: int, noun: str) -> str:
    """Return "1 pod" or "1,024 pods". `noun` must form its plural with an s, and may be a phrase: "more node"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
