"""How large YAML would be once it is read, found out beforehand.

A few lines of aliases can stand for gigabytes, and libyaml's loader overflows the C stack on deep nesting. Its parser
does neither.
"""

from dataclasses import dataclass

import yaml

from rtj.api.model import MAX_DEPTH, is_too_deep

try:
    from yaml import CSafeLoader as SafeLoader  # like kubectl, it allows tabs between words
except ImportError:
    from yaml import SafeLoader  # type: ignore[assignment]

__all__ = ["MAX_DEPTH", "MAX_MEBIBYTES", "SafeLoader", "TooLargeError", "YamlSizeLimit", "is_too_deep"]

MAX_VALUES = 2_000_000
MAX_DOCUMENTS = 20_000
MAX_MEBIBYTES = 32


class TooLargeError(Exception):
    """The message is a clause that names the limit. `line` counts from 0."""

    def __init__(self, problem: str, event: yaml.Event) -> None:
        super().__init__(problem)
        self.line = event.start_mark.line if event.start_mark else 0


@dataclass
class _Extent:
    values: int = 1
    characters: int = 0
    depth: int = 0
    is_open: bool = False


class YamlSizeLimit:
    """Adds up the texts of one file."""

    def __init__(self) -> None:
        self._documents = self._values = self._characters = 0

    def add(self, text: str) -> None:
        """Raise TooLargeError, or YAMLError for what is no YAML."""
        anchors: dict[str | None, _Extent] = {}
        around: list[_Extent] = []
        for event in yaml.parse(text, SafeLoader):
            if isinstance(event, yaml.DocumentStartEvent):
                self._documents += 1
                if self._documents > MAX_DOCUMENTS:
                    raise TooLargeError(f"the file has more than the limit of {MAX_DOCUMENTS:,} documents", event)
            elif isinstance(event, yaml.CollectionStartEvent):
                anchors[event.anchor] = extent = _Extent(depth=1, is_open=True)
                self._count(extent, len(around), event)
                around.append(extent)
            elif isinstance(event, yaml.CollectionEndEvent):
                around[-1].is_open = False
                _put(around.pop(), around)
            elif isinstance(event, yaml.ScalarEvent):
                anchors[event.anchor] = extent = _Extent(characters=len(event.value))
                self._count(extent, len(around), event)
                _put(extent, around)
            elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:  # the loader names an unknown one
                if (extent := anchors[event.anchor]).is_open:
                    raise TooLargeError("this document contains itself, by way of an alias", event)
                self._count(extent, len(around), event)
                _put(extent, around)

    def _count(self, extent: _Extent, depth: int, event: yaml.Event) -> None:
        self._values += extent.values
        self._characters += extent.characters
        if depth + extent.depth > MAX_DEPTH:
            problem = f"this document is nested deeper than the limit of {MAX_DEPTH} levels"
        elif self._values > MAX_VALUES:
            problem = f"the file has more than the limit of {MAX_VALUES:,} values"
        elif self._characters > MAX_MEBIBYTES << 20:
            problem = f"the file is larger than the limit of {MAX_MEBIBYTES} MiB"
        else:
            return
        cause = "with its aliases written out, " if isinstance(event, yaml.AliasEvent) else ""
        raise TooLargeError(cause + problem, event)


def _put(extent: _Extent, around: list[_Extent]) -> None:
    if around:
        around[-1].values += extent.values
        around[-1].characters += extent.characters
        around[-1].depth = max(around[-1].depth, extent.depth + 1)
