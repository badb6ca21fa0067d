"""The state of the global random generators of Python, numpy and torch, in built-in types.

Random generators of any library, one by one: the global ones, and those that the data's objects hold.

States are in built-in types and compact, since they are taken for every batch.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.checkpoint.state_dicts import from_bytes, to_bytes
from trainer_sidecar.training.data.introspection import objects_in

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


GeneratorState = tuple[str, Any]  # the kind of generator, and what it holds
GeneratorStates = dict[str, GeneratorState]


def capture_global() -> GeneratorStates:
    states = {"python": _capture("python", random), "torch": _capture("torch", torch.default_generator)}
    if numpy_random := sys.modules.get("numpy.random"):
        states["numpy"] = _capture("numpy", numpy_random)
    return states


def restore_global(states: Mapping[str, GeneratorState]) -> None:
    for name, state in states.items():
        _restore(_global(name), state)


def seed_global(name: str, value: int) -> None:
    if name == "torch":
        torch.default_generator.manual_seed(value)
    else:
        _global(name).seed(divmod(value, 2**32) if name == "numpy" else value)


class AttributeGenerators:
    """Those that are attributes of `root`, or of anything in it. `find` looks for any that were made since."""

    def __init__(self, root: object) -> None:
        self._root = root
        self.find()

    def find(self) -> None:
        self._places = [
            (f"{path}.{name}", owner, name)
            for path, owner in objects_in(self._root).items()
            for name, value in list(vars(owner).items())
            if _kind_of(value)
        ]

    def capture(self) -> GeneratorStates:
        found = ((path, vars(owner).get(name)) for path, owner, name in self._places)
        return {path: _capture(kind, each) for path, each in found if (kind := _kind_of(each))}

    def restore(self, states: Mapping[str, GeneratorState]) -> None:
        owners = objects_in(self._root) if states else {}
        for path, state in states.items():
            parent, _, name = path.rpartition(".")
            if parent in owners:
                attributes = vars(owners[parent])
                if attributes.get(name) is None:  # it was made on its first use
                    attributes[name] = _make(state)
                if _kind_of(attributes[name]) == state[0]:
                    _restore(attributes[name], state)
        self.find()


def _global(name: str) -> Any:
    if name == "numpy":
        return importlib.import_module("numpy.random")
    return torch.default_generator if name == "torch" else random


def _kind_of(value: object) -> str | None:
    if isinstance(value, torch.Generator):
        return "torch" if value is not torch.default_generator else None
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) or value is vars(random)["_inst"] else "python"
    if numpy_random := sys.modules.get("numpy.random"):
        if isinstance(value, numpy_random.RandomState):
            return "numpy" if value is not numpy_random.mtrand._rand else None
        if isinstance(value, numpy_random.Generator):
            return "numpy generator"
    return None


def _capture(kind: str, generator: Any) -> GeneratorState:
    if kind == "torch":
        return kind, to_bytes(generator.get_state())
    if kind == "python":
        version, words, gauss = generator.getstate()
        return kind, (version, array.array("I", words).tobytes(), gauss)
    return kind, _packed(generator.get_state(legacy=False) if kind == "numpy" else generator.bit_generator.state)


def _restore(generator: Any, state: GeneratorState) -> None:
    kind, content = state
    if kind == "torch":
        generator.set_state(from_bytes(content))
    elif kind == "python":
        version, words, gauss = content
        generator.setstate((version, tuple(array.array("I", words)), gauss))
    elif kind == "numpy":
        generator.set_state(_unpacked(content))
    else:
        generator.bit_generator.state = _unpacked(content)


def _make(state: GeneratorState) -> Any:
    kind, content = state
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    numpy_random = _global("numpy")
    bits = getattr(numpy_random, content["bit_generator"])()
    return numpy_random.RandomState(bits) if kind == "numpy" else numpy_random.Generator(bits)


def _packed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    return (value.dtype.str, value.tobytes()) if hasattr(value, "tobytes") else value


def _unpacked(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _unpacked(item) for key, item in value.items()}
    return importlib.import_module("numpy").frombuffer(value[1], value[0]) if isinstance(value, tuple) else value
