"""Loading an optimizer so that its state is as it was saved, and lies where it lay."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from trainer_sidecar.checkpoint import packing
from trainer_sidecar.checkpoint.errors import RestoreError, describe
from trainer_sidecar.checkpoint.packing import Entry, Loader, Stateful


@contextlib.contextmanager
def keeping_types(optimizers: Iterable[Any]) -> Iterator[None]:
    """torch casts all that it loads to the weight's dtype and device, such as an fp32 copy of a bf16 weight.

    With hooks, this also undoes that for an optimizer that a wrapper loads.
    """
    loading: dict[int, Any] = {}

    def note(optimizer: Any, saved: Any) -> None:
        loading[id(optimizer)] = saved

    def put_back(optimizer: Any) -> None:
        saved = loading.pop(id(optimizer))
        indices = [index for group in saved["param_groups"] for index in group["params"]]
        for index, parameter in zip(indices, packing.optimized_parameters(optimizer), strict=True):
            values, loaded = saved["state"].get(index), optimizer.state.get(parameter)
            if isinstance(values, dict) and isinstance(loaded, dict):
                # Where `step` must lie depends on settings, which torch knows.
                same = (key for key in loaded if key != "step" and type(values.get(key)) is type(loaded[key]))
                loaded.update(
                    {key: values[key] for key in same if key in values and _was_cast(values[key], loaded[key])}
                )
            elif values is not None and type(values) is type(loaded):
                optimizer.state[parameter] = values

    with contextlib.ExitStack() as hooks:
        for optimizer in optimizers:
            if "_optimizer_load_state_dict_post_hooks" in vars(optimizer):  # a wrapper may not have run `__init__`
                hooks.enter_context(optimizer.register_load_state_dict_pre_hook(note))
                hooks.enter_context(optimizer.register_load_state_dict_post_hook(put_back, prepend=True))
        yield


def _was_cast(saved: Any, loaded: Any) -> bool:
    return not isinstance(saved, torch.Tensor) or (saved.dtype, saved.device) != (loaded.dtype, loaded.device)


@contextlib.contextmanager
def keeping_addresses(holder: Stateful) -> Iterator[None]:
    """Loading replaces an optimizer's tensors, and a CUDA graph that was captured before would go on with the old."""
    if not isinstance(holder, torch.optim.Optimizer):
        yield
        return

    def dicts() -> dict[int, Any]:
        states = {id(parameter): state for parameter, state in getattr(holder, "state", {}).items()}
        return {**dict(enumerate(holder.param_groups)), **states}

    before = {owner: dict(values) for owner, values in dicts().items() if isinstance(values, dict)}
    yield
    # Memory that several values shared before may have to hold different ones now.
    taken = {each.data_ptr() for each in packing.optimized_parameters(holder) if _is_plain(each)}
    for owner, values in dicts().items():
        for key, old in before.get(owner, {}).items():
            new = values.get(key)
            if _is_plain(old) and _is_plain(new) and _kind(old) == _kind(new) and old.data_ptr() not in taken:
                taken.add(old.data_ptr())
                old.detach().copy_(new.detach())
                values[key] = old


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter) and packing.is_dense_tensor(value) and value.is_contiguous()
    )


def _kind(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


_TRANSIENT = (OSError, MemoryError, torch.cuda.OutOfMemoryError, torch.AcceleratorError, torch.distributed.DistError)
# By their text too, since `Module.load_state_dict` gathers errors into a RuntimeError of its own.
_OF_A_PEER_OR_DEVICE = re.compile(r"(?i)gloo/transport|closed by peer|reset by peer|NCCL error|CUDA (driver )?error")


def load_holders(
    state: Mapping[str, Stateful],
    entries: Mapping[str, Entry],
    loaded: Mapping[str, torch.Tensor],
    source: str,
    load: Loader,
    uncast: Sequence[Any] = (),
) -> None:
    accelerator = packing.accelerator_of(state)
    with keeping_types(uncast):
        for name, holder in state.items():
            if (entry := entries.get(name)) is None:  # one that rtj added
                continue
            try:
                own = [loaded[record["key"]] for record in entry["tensors"]]
                with keeping_addresses(holder):
                    holder.load_state_dict(packing.unpack(entry, own, accelerator, load))
            except Exception as error:
                if is_transient(error):
                    raise
                raise RestoreError(f"{name!r} cannot load its state from {source}: {describe(error)}") from error


def is_transient(error: BaseException) -> bool:
    """Say whether a restart, perhaps on another node, may get past this error in loading."""
    return isinstance(error, _TRANSIENT) or bool(_OF_A_PEER_OR_DEVICE.search(str(error)))
