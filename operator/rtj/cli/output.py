"""Writes to a terminal or a pipe.

All text goes through `rtj.text.safe`, since much of it comes from jobs and may hold escape sequences. Colours and line
wrapping are used only on a terminal.
"""

import contextlib
import json
import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from rtj.cli.options import Format
from rtj.text import Line, Tone, safe

_NARROWEST, _WIDEST = 40, 120
_ESCAPES = {Tone.STRONG: "1", Tone.FAINT: "2", Tone.BAD: "1;31", Tone.GOOD: "1;32", Tone.WARNING: "1;33"}


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def stdout(text: str, tone: Tone = Tone.PLAIN) -> None:
    """Print one line to stdout."""
    _write(sys.stdout, text, tone)


def stderr(text: str, tone: Tone = Tone.PLAIN) -> None:
    """Print one line to stderr."""
    _write(sys.stderr, text, tone)


def print_lines(lines: Iterable[Line]) -> None:
    """Print to stdout. A terminal gets long lines wrapped to their `indent`; a pipe gets them whole, for grep."""
    for line in _wrapped(lines) if is_terminal(sys.stdout) else lines:
        stdout(line.text, line.tone)


@contextlib.contextmanager
def redrawing() -> Iterator[Callable[[Sequence[Line]], None]]:
    """Yield a function that replaces the lines that it drew before. On exit, the last lines are printed in full."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    last: list[Line] = []

    def draw(lines: Sequence[Line]) -> None:
        last[:] = lines
        styled = "\n".join(_styled(sys.stdout, line.text, line.tone) for line in _wrapped(lines))
        live.update(Text.from_ansi(styled), refresh=True)

    try:
        with Live(console=Console(), auto_refresh=False, transient=True, redirect_stdout=False) as live:
            yield draw
    finally:
        print_lines(last)


def dump(data: object, fmt: Format, is_one_of_many: bool = False) -> None:
    """Print JSON or YAML. Both escape all but printable ASCII, so the data is exact and still safe for a terminal.

    `is_one_of_many` starts a YAML document with `---`.
    """
    if fmt is Format.YAML:
        import yaml

        sys.stdout.write(yaml.safe_dump(data, sort_keys=False, width=sys.maxsize, explicit_start=is_one_of_many))
    else:
        sys.stdout.write(json.dumps(data, indent=2) + "\n")
    sys.stdout.flush()


def _wrapped(lines: Iterable[Line]) -> Iterator[Line]:
    width = min(_WIDEST, max(_NARROWEST, shutil.get_terminal_size().columns))
    for line in lines:
        if line.indent is None:
            yield line
            continue
        parts = textwrap.wrap(safe(line.text), width, subsequent_indent=" " * line.indent, break_on_hyphens=False)
        yield from (Line(part, line.tone) for part in parts)


def _styled(stream: TextIO, text: str, tone: Tone) -> str:
    encoding = stream.encoding or "utf-8"
    text = safe(text).encode(encoding, "backslashreplace").decode(encoding)
    if tone in _ESCAPES and is_terminal(stream) and not os.environ.get("NO_COLOR"):
        return f"\x1b[{_ESCAPES[tone]}m{text}\x1b[0m"
    return text


def _write(stream: TextIO, text: str, tone: Tone) -> None:
    stream.write(_styled(stream, text, tone) + "\n")
    stream.flush()
