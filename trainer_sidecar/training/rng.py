"""Saves, restores and seeds the random generators of Python, numpy and torch.

A generator is read and written in its library's own form by `_get_state` and `_set_state`. Checkpoints hold only
built-in types, and store that form in one of two encodings:

- `RandomState`, of all global generators at once, is taken once for each save and epoch. numpy's arrays become lists.
- `GeneratorState`, of a single generator, is taken for every batch, so its arrays are packed into bytes.
"""

from __future__ import annotations

import array
import contextlib
import hashlib
import importlib
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trainer_sidecar.checkpoint.state_dicts import from_bytes, to_bytes

RandomState = dict[str, Any]
"""By the name of a global generator ("python", "torch" or "numpy"), or by the type of an accelerator."""
GeneratorState = tuple[str, Any]
"""The generator's kind, as `kind_of` gives it, and its packed state."""
GeneratorStates = dict[str, GeneratorState]


def capture(accelerator: torch.device | None = None) -> RandomState:
    """Return the state of the global generators, and of the generator of `accelerator`."""
    state = {name: _get_state(name, _global(name)) for name in _global_names()}
    if "numpy" in state:
        state["numpy"] = _map_arrays(state["numpy"], lambda values: values.tolist())
    if accelerator and hasattr(module := getattr(torch, accelerator.type, None), "get_rng_state"):
        state[accelerator.type] = to_bytes(module.get_rng_state(accelerator))  # type: ignore[union-attr]
    return state


def restore(state: RandomState, accelerator: torch.device | None = None) -> None:
    """Set the generators to a state from `capture`."""
    for name in ("python", "torch"):
        _set_state(name, _global(name), state[name])
    if "numpy" in state:
        with contextlib.suppress(ImportError):
            _set_state("numpy", _global("numpy"), state["numpy"])
    if accelerator and accelerator.type in state:
        getattr(torch, accelerator.type).set_rng_state(from_bytes(state[accelerator.type]), accelerator)


def resume(state: RandomState, step: int, rank: int, saved_world_size: int, accelerator: torch.device | None) -> None:
    """Restore a checkpoint's `state`, or derive a seed from it on a rank that the saved run did not have."""
    if rank < saved_world_size:
        restore(state, accelerator)
    else:
        # A new rank has loaded the state of rank `rank % saved_world_size`, and must not repeat that rank's numbers.
        # Saved ranks with equal states, as in a tensor-parallel group, still give their new ranks equal states.
        seed(derive_seed(state["torch"], step, rank // saved_world_size), accelerator)


@contextlib.contextmanager
def rewound_to(state: RandomState) -> Iterator[None]:
    """Run the block with the global generators in `state`, and then put them back as they were."""
    before = capture()
    restore(state)
    try:
        yield
    finally:
        restore(before)


def derive_seed(*parts: object) -> int:
    """Return a seed that depends on `parts` alone, and so is the same in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")


def seed(value: int, accelerator: torch.device | None = None) -> None:
    """Seed all global generators. Those of devices are left alone unless there is an `accelerator`."""
    for name in _global_names():
        seed_global(name, value)
    if accelerator:
        torch.manual_seed(value)


def seed_global(name: str, value: int) -> None:
    """Seed one global generator."""
    if name == "torch":
        torch.default_generator.manual_seed(value)
    else:  # numpy gets two words, or it would draw the same stream as torch
        _global(name).seed(divmod(value, 2**32) if name == "numpy" else value)


def capture_global() -> GeneratorStates:
    """Return the packed state of each global generator, by name."""
    return {name: capture_generator(name, _global(name)) for name in _global_names()}


def restore_global(states: Mapping[str, GeneratorState]) -> None:
    """Set those global generators that `states` names."""
    for name, state in states.items():
        restore_generator(_global(name), state)


def kind_of(value: object) -> str | None:
    """Return the kind of generator that `value` is. A global generator, or one without a state, has none."""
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


def capture_generator(kind: str, generator: Any) -> GeneratorState:
    state = _get_state(kind, generator)
    if kind == "python":
        version, words, gauss = state
        return kind, (version, array.array("I", words).tobytes(), gauss)
    return kind, _map_arrays(state, lambda values: (values.dtype.str, values.tobytes()))


def restore_generator(generator: Any, state: GeneratorState) -> None:
    kind, packed = state
    if kind == "python":
        version, words, gauss = packed
        _set_state(kind, generator, (version, tuple(array.array("I", words)), gauss))
    else:
        _set_state(kind, generator, _unpack_arrays(packed))


def new_generator(state: GeneratorState) -> Any:
    """Return a generator of the kind that can take `state`."""
    kind, packed = state
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random()
    numpy_random = _global("numpy")
    bits = getattr(numpy_random, packed["bit_generator"])()
    return numpy_random.RandomState(bits) if kind == "numpy" else numpy_random.Generator(bits)


def _global_names() -> tuple[str, ...]:
    """numpy counts only once the script has imported it."""
    return ("python", "torch", "numpy") if sys.modules.get("numpy.random") else ("python", "torch")


def _global(name: str) -> Any:
    if name == "numpy":
        return importlib.import_module("numpy.random")
    return torch.default_generator if name == "torch" else random


def _get_state(kind: str, generator: Any) -> Any:
    if kind == "torch":
        return to_bytes(generator.get_state())
    if kind == "python":
        return generator.getstate()
    return generator.get_state(legacy=False) if kind == "numpy" else generator.bit_generator.state


def _set_state(kind: str, generator: Any, state: Any) -> None:
    if kind == "torch":
        generator.set_state(from_bytes(state))
    elif kind == "python":
        generator.setstate(state)
    elif kind == "numpy":
        generator.set_state(state)
    else:
        generator.bit_generator.state = state


def _map_arrays(state: Any, encode: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        return {key: _map_arrays(item, encode) for key, item in state.items()}
    return encode(state) if hasattr(state, "tobytes") else state


def _unpack_arrays(packed: Any) -> Any:
    if isinstance(packed, dict):
        return {key: _unpack_arrays(item) for key, item in packed.items()}
    return importlib.import_module("numpy").frombuffer(packed[1], packed[0]) if isinstance(packed, tuple) else packed
