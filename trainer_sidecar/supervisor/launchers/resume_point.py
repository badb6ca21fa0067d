"""The words of a call of torchrun that say where to resume, so that the operator can compare the pods' calls.

Calls differ for many harmless reasons, such as a time in a run's name, so only plain signs of a checkpoint count.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

_MAX_WORDS, _MAX_CHARACTERS = 16, 300
_RESUME_LABEL = re.compile(r"\b(resume|restore|(start|initial|first) (step|epoch|iter|iteration))\b")
_RESUME_FLAG = re.compile(r"--?(auto[-_])?(resume|restore)")
_CHECKPOINT = re.compile(r"\.(pt|pth|ckpt|safetensors|pth\.tar)$|(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+/?$", re.I)
_DATA = re.compile(r"\b(data|dataset|shards?|train|val|valid|test)\b")
_CHECKPOINT_WORD = re.compile(r"checkpoint|ckpt|step|epoch|iter")
_ASSIGNMENT = re.compile(r"([-+\w.]+)=(.*)", re.DOTALL)


def named(arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """`variables` are those that the command has set."""
    words = [word for word in arguments if _RESUME_FLAG.fullmatch(word)]
    for label, value in (*_labelled(arguments), *sorted(variables.items())):
        about = f"{_in_words(label)} {_in_words(os.path.basename(value.rstrip('/')))}"
        is_data = _DATA.search(about) and not _CHECKPOINT_WORD.search(about)
        is_resumed = _RESUME_LABEL.search(_in_words(label)) and re.search(r"[\d/.]", value)
        if is_resumed or (_CHECKPOINT.search(value) and not is_data):
            words.append(value)
    return words[:_MAX_WORDS]


def found(words: Sequence[str], cwd: str) -> list[str]:
    """Leave out the paths with nothing in them, which the script is yet to write."""
    return [word for word in words if re.fullmatch(r"-.*|\d+|\w+://.*", word) or _is_filled(os.path.join(cwd, word))]


def comparable(words: Sequence[str], hostname: str) -> tuple[str, ...]:
    own_name = re.compile(rf"(?<![a-z0-9]){re.escape(hostname)}(?![a-z0-9])")
    return tuple(own_name.sub("$HOSTNAME", word)[-_MAX_CHARACTERS:] for word in words)


def _labelled(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    flag = ""
    for word in arguments:
        if assignment := _ASSIGNMENT.fullmatch(word):
            yield f"{flag} {assignment[1]}" if flag and not word.startswith("-") else assignment[1], assignment[2]
        elif not word.startswith("-"):
            yield flag, word
        flag = word if word.startswith("-") and not assignment else ""


def _in_words(name: str) -> str:
    return re.sub(r"[^a-z]+", " ", name.lower())


def _is_filled(path: str) -> bool:
    try:
        if not os.path.isdir(path):
            return os.path.getsize(path) > 0
        with os.scandir(path) as entries:
            return any(entries)
    except (OSError, ValueError):
        return False
