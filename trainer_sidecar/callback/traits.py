"""What tells a script's trainings apart, for one that skips those it has finished when it starts again."""

from __future__ import annotations

import contextlib
import hashlib
import inspect
import sys
from collections.abc import Callable, Collection
from typing import Any

import torch

_SAMPLE = 64


def traits_of(objects: Collection[object], data: object) -> str:
    """Digests, the most telling first. Any of them may differ from start to start, or be the same for all trainings."""
    traits = _lines_of_script, lambda: _indices(data), lambda: _settings(objects), lambda: _first_weights(objects)
    return " ".join(map(_digest, traits))


def _digest(trait: Callable[[], object]) -> str:
    value = None
    with contextlib.suppress(Exception):  # the objects are the user's, and may be of any kind
        value = trait()
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]


def _lines_of_script() -> list[int]:
    script, frame, lines = vars(sys.modules["__main__"]), inspect.currentframe(), []
    while frame:
        lines += [frame.f_lineno] * (frame.f_globals is script)
        frame = frame.f_back
    return lines


def _indices(data: Any) -> list[list[int]]:
    """Of a `Subset` or a `SubsetRandomSampler`, as for a fold."""
    parts = (getattr(getattr(data, name, None), "indices", None) for name in ("dataset", "sampler"))
    return [[len(each), *map(int, each[:: len(each) // _SAMPLE + 1])] for each in parts if each is not None]


def _settings(objects: Collection[object]) -> list[object]:
    groups = [group for each in objects if isinstance(each, torch.optim.Optimizer) for group in each.param_groups]
    return [value for group in groups for value in group.values() if isinstance(value, int | float)]


def _first_weights(objects: Collection[object]) -> object:
    weight = next(next(each for each in objects if isinstance(each, torch.nn.Module)).parameters())
    local = getattr(weight, "_local_tensor", weight).detach()
    return tuple(weight.shape), local[(0,) * (local.dim() - 1)][
        :_SAMPLE
    ].tolist() if local.is_cpu or local.is_cuda else ()
