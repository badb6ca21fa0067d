"""Reads a source job field by field, so that nothing is dropped silently.

`Fields` remembers which keys a translation has read. Whatever is left at the end gets a warning, with its line and the
nearest spelling. A value of the wrong type raises `BadManifestError`.
"""

import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from rtj.api.model import Json
from rtj.convert.documents import BadManifestError, Document, FieldPath

_TYPE_NAMES = {dict: "a mapping", list: "a list", str: "text", bool: "true or false"}
_PLACEHOLDER = re.compile(r"\$\{?\w|\{\{")


@dataclass(frozen=True, order=True)
class ManifestWarning:
    file: str
    line: int
    message: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: warning: {self.message}"


@dataclass
class Fields:
    """One mapping of a document, at `path`. All mappings of a job share one list of warnings."""

    document: Document
    warnings: list[ManifestWarning]
    values: Json
    path: FieldPath = ()
    _read: set[str] = field(default_factory=set)
    _parts: dict[FieldPath, "Fields"] = field(default_factory=dict)

    def take(self, key: str, shape: object = None) -> Any:
        """Mark `key` as read, and return a copy of its value, after checking that against `shape`.

        A shape is a type, `[shape]` for a list, or `{key: shape}` for the keys that matter, with `*` for any key.
        """
        self._read.add(key)
        if key not in self.values:
            return None
        self._check(self.values[key], shape, (key,))
        return unshared(self.values[key])

    def text(self, key: str) -> str | None:
        value = self.values.get(key)
        text: str | None = str(self.take(key)) if type(value) is int else self.take(key, str)
        return text or None

    def flag(self, key: str) -> bool:
        if (word := self.values.get(key)) in ("true", "false"):
            return bool(self.take(key) and word == "true")
        return bool(self.take(key, bool))

    def number(self, key: str, default: int | None = None, least: int = 0) -> int | None:
        value = self.take(key)
        if value is None:
            return default
        if not (match := re.fullmatch(r"(-?[0-9]{1,18})(\.0)?", str(value).strip())) or int(match[1]) < least:
            self.refuse(key, f"must be a whole number from {least} up, not {shown(value)}{_advice_for(value)}")
        return int(match[1])

    def count(self, key: str, default: int, least: int = 0) -> int:
        number = self.number(key, least=least)
        return default if number is None else number

    def texts_by_name(self, key: str) -> dict[str, str]:
        texts: dict[str, str] = self.take(key, {"*": str}) or {}
        return texts

    def part(self, key: str) -> "Fields":
        """Return the mapping at `key`, which is empty if the key is missing."""
        return self._part((key,), self.take(key, dict) or {})

    def parts(self, key: str) -> list["Fields"]:
        """Return the mappings in the list at `key`."""
        return [self._part((key, index), each) for index, each in enumerate(self.take(key, [dict]) or [])]

    def ignore(self, *keys: str) -> None:
        """Leave `keys` out with no warning: the server wrote them, or rtj replaces their mechanism with its own."""
        self._read.update(keys)

    def ignore_the_rest(self) -> None:
        """Leave out all unread keys with no warning, since the mapping as a whole has had one."""
        self._read.update(self.values)
        self._parts.clear()

    def drop(self, key: str, advice: str, unless: tuple[object, ...] = ()) -> None:
        """Leave `key` out with a warning, except for the values in `unless`, which ask for what rtj does anyway."""
        if (value := self.take(key)) is not None and value not in unless:
            self.warn(key, f"is not carried over: {advice}")

    def warn(self, key: str | None, message: str) -> None:
        path = (*self.path, key) if key else self.path
        self.warn_at_line(f"{_dotted(path)} {message}", self.document.line_of(path))

    def warn_at_line(self, message: str, line: int) -> None:
        self.warnings.append(ManifestWarning(self.document.file, line, f"{self.document.title}: {message}."))

    def refuse(self, key: str | None, problem: str) -> NoReturn:
        self._refuse((key,) if key else (), problem)

    def warn_about_leftovers(self) -> None:
        for key in (key for key in self.values if key not in self._read):
            near = difflib.get_close_matches(key, sorted(self._read - self.values.keys()), n=1, cutoff=0.8)
            advice = f"if you meant {near[0]}, correct it" if near else "check its place and spelling, or do without it"
            self.warn(key, f"is not carried over, since rtj has nothing like it: {advice}")
        for part in self._parts.values():
            part.warn_about_leftovers()

    def _part(self, steps: FieldPath, values: Json) -> "Fields":
        return self._parts.setdefault(steps, Fields(self.document, self.warnings, values, (*self.path, *steps)))

    def _check(self, value: Any, shape: object, steps: FieldPath) -> None:
        wanted = shape if isinstance(shape, type) else type(shape)
        if shape is not None and not isinstance(value, wanted):
            self._refuse(steps, f"must be {_TYPE_NAMES[wanted]}, not {shown(value)}{_advice_for(value)}")
        if isinstance(shape, list):
            for index, item in enumerate(value):
                self._check(item, shape[0], (*steps, index))
        elif isinstance(shape, dict):
            for key, item in value.items():
                self._check(item, shape.get(key, shape.get("*")), (*steps, key))

    def _refuse(self, steps: FieldPath, problem: str) -> NoReturn:
        path, document = (*self.path, *steps), self.document
        place = f"{document.file}:{document.line_of(path)}"
        raise BadManifestError(f"{place}: {document.title}: {_dotted(path)} {problem}.")


def unshared(value: Any) -> Any:
    """Return a copy in which YAML's aliases are no longer one object."""
    if isinstance(value, dict):
        return {key: unshared(item) for key, item in value.items()}
    return [unshared(item) for item in value] if isinstance(value, list) else value


def texts_in(value: Any) -> Iterator[str]:
    """Yield every string in `value`, including keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from texts_in(item)


def is_number(text: str) -> bool:
    """Whether `text` is a whole number that fits a Kubernetes field."""
    return text.isdecimal() and len(text) <= 18


def present(**values: object) -> Json:
    """Return the arguments that are not None."""
    return {key: value for key, value in values.items() if value is not None}


def shown(value: object, length: int = 70) -> str:
    """Return `value` as short JSON, for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= length else f"{text[: length - 3]}..."


def _advice_for(value: object) -> str:
    is_placeholder = isinstance(value, str) and _PLACEHOLDER.search(value)
    return ": fill in the file's variables first, with envsubst or helm template" if is_placeholder else ""


def _dotted(path: FieldPath) -> str:
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path).removeprefix(".")
