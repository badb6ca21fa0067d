"""Durations as users write them: 90s, 10m, 1h, 1h30m, 500ms."""

import re

PATTERN = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h))+$"
_WHOLE, _PART = re.compile(PATTERN), re.compile(r"([0-9.]+)(ms|s|m|h)")
_SECONDS_IN = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def parse_duration(text: str) -> float:
    """Return the duration in seconds."""
    if not _WHOLE.fullmatch(text):
        raise ValueError(f"{text!r} is not a duration: write it as 90s, 10m or 1h")
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in _PART.findall(text))
