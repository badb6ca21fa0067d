"""Refuses YAML that would be too large or too deeply nested, before it is loaded.

A few lines of aliases can expand to gigabytes, and libyaml's loader overflows the C stack on deep nesting. Its event
parser does neither, so the size is added up from the parser's events.
"""

from dataclasses import dataclass

import yaml

from rtj.api.model import MAX_DEPTH

try:
    from yaml import CSafeLoader as SafeLoader  # like kubectl, it allows tabs between words
except ImportError:
    from yaml import SafeLoader  # type: ignore[assignment]

__all__ = ["MAX_MEBIBYTES", "SafeLoader", "TooLargeError", "YamlSizeLimit"]

MAX_VALUES = 2_000_000
MAX_DOCUMENTS = 20_000
MAX_MEBIBYTES = 32


class TooLargeError(Exception):
    """The message is a clause that names the limit. `line` counts from 0."""

    def __init__(self, problem: str, event: yaml.Event) -> None:
        super().__init__(problem)
        self.line = event.start_mark.line if event.start_mark else 0


@dataclass
class _Size:
    values: int = 1
    characters: int = 0
    depth: int = 0
    is_open: bool = False


class YamlSizeLimit:
    """Adds up the size of one file's documents, with their aliases expanded."""

    def __init__(self) -> None:
        self._documents = self._values = self._characters = 0

    def add(self, text: str) -> None:
        """Count `text`. Raise TooLargeError over a limit, or YAMLError if it is not YAML."""
        anchors: dict[str | None, _Size] = {}
        parents: list[_Size] = []
        for event in yaml.parse(text, SafeLoader):
            if isinstance(event, yaml.DocumentStartEvent):
                self._documents += 1
                if self._documents > MAX_DOCUMENTS:
                    raise TooLargeError(f"the file has more than the limit of {MAX_DOCUMENTS:,} documents", event)
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = size = _Size(depth=1, is_open=True)
                self._count(size, len(parents), event)
                parents.append(size)
            elif isinstance(event, yaml.CollectionEndEvent):
                parents[-1].is_open = False
                _add_to_parent(parents.pop(), parents)
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = size = _Size(characters=len(event.value))
                self._count(size, len(parents), event)
                _add_to_parent(size, parents)
            elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:  # the loader reports others
                if (size := anchors[event.anchor]).is_open:
                    raise TooLargeError("this document contains itself, by way of an alias", event)
                self._count(size, len(parents), event)
                _add_to_parent(size, parents)

    def _count(self, size: _Size, depth: int, event: yaml.Event) -> None:
        self._values += size.values
        self._characters += size.characters
        if depth + size.depth > MAX_DEPTH:
            problem = f"this document is nested deeper than the limit of {MAX_DEPTH} levels"
        elif self._values > MAX_VALUES:
            problem = f"the file has more than the limit of {MAX_VALUES:,} values"
        elif self._characters > MAX_MEBIBYTES << 20:
            problem = f"the file is larger than the limit of {MAX_MEBIBYTES} MiB"
        else:
            return
        cause = "with its aliases written out, " if isinstance(event, yaml.AliasEvent) else ""
        raise TooLargeError(cause + problem, event)


def _add_to_parent(size: _Size, parents: list[_Size]) -> None:
    if parents:
        parents[-1].values += size.values
        parents[-1].characters += size.characters
        parents[-1].depth = max(parents[-1].depth, size.depth + 1)
