"""Formats numbers and times for the page. Times are in UTC, since the page may be read anywhere."""

from datetime import UTC, datetime

DAY = 86400


def amount(number: float) -> str:
    """Format a number with two or three significant digits and no exponent: 0.0042, 3.1, 1,250."""
    if number >= 99.95:
        return f"{number:,.0f}"
    if number >= 0.995:
        return f"{number:.1f}"
    return f"{number:#.2g}" if number >= 0.0001 else "<0.0001" if number else "0"


def percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def clock(time: float, pattern: str = "%H:%M:%S") -> str:
    return datetime.fromtimestamp(time, UTC).strftime(pattern)


def day(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC).day} {clock(time, '%b')}"


def date(time: float) -> str:
    return f"{day(time)} {clock(time, '%Y')}"


def day_and_time(time: float) -> str:
    return f"{day(time)} {clock(time)}"


def period(start: float, end: float) -> str:
    last = clock(end) if date(start) == date(end) else f"{date(end)}, {clock(end)}"
    return f"{date(start)}, {clock(start)}" + (f" to {last}" if end - start >= 1 else "")
