"""The state of the global random generators of Python, numpy and torch, in built-in types."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch

from trainer_sidecar.checkpoint.tensors import from_bytes, to_bytes

RandomState = dict[str, Any]


def capture(accelerator: torch.device | None = None) -> RandomState:
    state: RandomState = {"python": random.getstate(), "torch": to_bytes(torch.get_rng_state())}
    if numpy_random := sys.modules.get("numpy.random"):
        state["numpy"] = _plain(numpy_random.get_state(legacy=False))
    if accelerator and hasattr(module := getattr(torch, accelerator.type, None), "get_rng_state"):
        state[accelerator.type] = to_bytes(module.get_rng_state(accelerator))  # type: ignore[union-attr]
    return state


def restore(state: RandomState, accelerator: torch.device | None = None) -> None:
    random.setstate(state["python"])
    torch.set_rng_state(from_bytes(state["torch"]))
    if "numpy" in state:
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy.random").set_state(state["numpy"])
    if accelerator and accelerator.type in state:
        getattr(torch, accelerator.type).set_rng_state(from_bytes(state[accelerator.type]), accelerator)


def resume(state: RandomState, step: int, rank: int, saved_world_size: int, accelerator: torch.device | None) -> None:
    if rank < saved_world_size:
        restore(state, accelerator)
    else:
        # It has another rank's state, and must not draw that rank's numbers. But where lenders drew alike, as those of
        # a tensor-parallel group must, so do the ranks that they lend to.
        seed(derive_seed(state["torch"], step, rank // saved_world_size), accelerator)


@contextlib.contextmanager
def rewound_to(state: RandomState) -> Iterator[None]:
    now = capture()
    restore(state)
    try:
        yield
    finally:
        restore(now)


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def seed(value: int, accelerator: torch.device | None = None) -> None:
    random.seed(value)
    if accelerator:
        torch.manual_seed(value)
    else:
        torch.default_generator.manual_seed(value)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(divmod(value, 2**32))  # as two words, or numpy would draw the same stream as torch


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value
