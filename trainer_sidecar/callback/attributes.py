"""What samplers and streams carry from epoch to epoch in their attributes: counters, and lists that they shuffle.

Only what has changed since the start is saved, so a setting that the user edits between two starts takes effect. Flags
and caches are left out on purpose: they tell of files and connections that a new process doesn't have.
"""

from __future__ import annotations

import array
import copy
import operator
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.callback.parts import makes_order
from trainer_sidecar.checkpoint.tensors import from_bytes, to_bytes

Change = tuple[str, Any, bool]  # its form, its content, and whether it was made in place
Changes = dict[str, Change]

_MOST_ITEMS = 2_000_000
_NUMBERS = (int, float)


class Attributes:
    """Compares the attributes of `parts` with what they were when this was made."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._parts = parts
        self._first = {
            path: {name: (value, _copy(value, makes_order(part))) for name, value in vars(part).items()}
            for path, part in parts.items()
        }

    def changes(self, most_items: int = _MOST_ITEMS) -> Changes:
        found: Changes = {}
        for path, part, name, original, first in self._each():
            now = vars(part).get(name)
            change = _change(first, now, most_items) if now is not first else None
            # A dataset that is indexed has no say in the order, unless somebody shuffles it.
            if change and (change[0] == "order" or makes_order(part)):
                found[path] = (*change, now is original)
        return found

    def numbers_set_by_epoch(self) -> Changes:
        return {
            path: ("number", vars(part)[name], False)
            for path, part, name, _, _ in self._each()
            if hasattr(type(part), "set_epoch") and type(vars(part).get(name)) in _NUMBERS
        }

    def apply(self, changes: Mapping[str, Change]) -> None:
        for path, part, name, original, first in self._each():
            if path in changes:
                form, content, is_in_place = changes[path]
                if (value := _changed(first, form, content)) is not None:
                    vars(part)[name] = _filled(original, value) if is_in_place else value

    def return_to(self, changes: Mapping[str, Change]) -> None:
        """Like `apply`, but undo all other changes too."""
        others = self.changes().keys() - changes.keys()
        for path, part, name, original, first in self._each():
            if path in others:
                vars(part)[name] = _filled(original, first)
        self.apply(changes)

    def undo_loading(self) -> None:
        """Put back attributes of any kind, which `load_state_dict` may have set."""
        for _, part, name, original, first in self._each():
            if makes_order(part):
                vars(part)[name] = _filled(original, first)

    def _each(self) -> Iterator[tuple[str, Any, str, Any, Any]]:
        for path, part in self._parts.items():
            for name, (original, first) in self._first[path].items():
                yield f"{path}.{name}", part, name, original, first


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:  # a shared one is how `set_epoch` reaches workers
        return value.is_cpu and value.layout is torch.strided and not (value.requires_grad or value.is_shared())
    numpy = sys.modules.get("numpy")
    return bool(numpy and type(value) is numpy.ndarray and value.dtype.kind in "biuf" and value.flags.writeable)


def _count(value: Any) -> int:
    return len(value) if isinstance(value, list) else value.numel() if torch.is_tensor(value) else value.size


def _bytes(value: Any) -> bytes:
    return to_bytes(value) if torch.is_tensor(value) else value.tobytes()


def _copy(value: Any, with_arrays: bool) -> Any:
    if (type(value) is list or (with_arrays and _is_array(value))) and _count(value) <= _MOST_ITEMS:
        return value.clone() if torch.is_tensor(value) else copy.copy(value)
    return value


def _filled(original: Any, value: Any) -> Any:
    """`original` with the content of `value`, for those who hold it too. A number is just replaced."""
    if original is value or not (type(original) is list or _is_array(original)):
        return value
    original[slice(None) if type(original) is list else ...] = value
    return original


def _change(first: Any, now: Any, most_items: int) -> tuple[str, Any] | None:
    if type(first) in _NUMBERS and type(now) in _NUMBERS:
        return ("number", now) if now != first else None
    if type(now) is not type(first) or not (type(now) is list or _is_array(now)) or _count(now) > most_items:
        return None
    if type(now) is not list:
        is_alike = (now.shape, now.dtype) == (first.shape, first.dtype)
        return ("array", content) if is_alike and (content := _bytes(now)) != _bytes(first) else None
    if len(now) == len(first):
        if all(map(operator.is_, now, first)):
            return None
        places = {id(item): place for place, item in enumerate(first)}
        if all(id(item) in places for item in now):
            return "order", array.array("I", [places[id(item)] for item in now]).tobytes()
    return ("numbers", list(now)) if all(type(item) in _NUMBERS for item in now) else None


def _changed(first: Any, form: str, content: Any) -> Any:
    """None if it doesn't fit, as after the user has changed the data."""
    if form == "number":
        return content if type(first) in _NUMBERS else None
    if form == "array":
        if not (_is_array(first) and first.nbytes == len(content)):
            return None
        if torch.is_tensor(first):
            return from_bytes(content, first.dtype).reshape(first.shape)
        return sys.modules["numpy"].frombuffer(content, first.dtype).reshape(first.shape).copy()
    if type(first) is not list:
        return None
    if form == "numbers":
        return list(content)
    order = array.array("I", content)
    return [first[place] for place in order] if len(order) == len(first) else None
