"""Finding the optimizers, schedulers, GradScalers and DeepSpeed engines that nothing in `state` refers to."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


class Nearby:
    """A search takes some 50 ms, and less in a warm rank. It is made again only if there may be a new object."""

    def __init__(self) -> None:
        self._found: list[weakref.ref[Any]] = []
        self._other_references: list[int] = []

    def find(self) -> list[Any]:
        engine = getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", Optimizer)
        bases = Optimizer, LRScheduler, torch.amp.GradScaler, engine
        found = [each for reference in self._found if (each := reference()) is not None]
        if _count_other_references(bases, found) != self._other_references:
            found = instances_of(*bases)
            self._found, self._other_references = [*map(weakref.ref, found)], _count_other_references(bases, found)
        return found


def instances_of(*bases: type) -> list[Any]:
    objects = gc.get_objects()
    return list(itertools.compress(objects, map(set(_with_subclasses(bases)).__contains__, map(type, objects))))


def _count_other_references(bases: tuple[type, ...], found: list[Any]) -> list[int]:
    """Each instance holds one reference to its class."""
    known = [id(type(each)) for each in found]
    return [sys.getrefcount(kind) - known.count(id(kind)) for kind in _with_subclasses(bases)]


def _with_subclasses(bases: tuple[type, ...]) -> list[type]:
    kinds = list(bases)
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    return kinds
