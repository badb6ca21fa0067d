"""Counted nouns for events, status messages and the CLI's output."""


def plural(number: int, noun: str) -> str:
    """Return "1 pod" or "1,024 pods". `noun` must form its plural with an s, and may be a phrase: "more node"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
