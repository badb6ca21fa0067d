"""Which of the saved tensors are weights, or their optimizer state. If ranks differ in those, the size can't change."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

import torch

from trainer_sidecar.checkpoint import inventory
from trainer_sidecar.checkpoint.errors import RestoreError
from trainer_sidecar.checkpoint.packing import Entry, Stateful, TensorRecord


class Weights:
    """Buffers, such as BatchNorm's statistics, and whatever else a rank keeps for itself, are not among them."""

    def __init__(self, state: Mapping[str, Stateful]) -> None:
        self._state = state
        self._shapes: dict[str, set[tuple[int, ...]]] = {}
        self._buffers: dict[str, set[str]] = {}
        self._optimizing: set[str] = set()
        for name, holder in state.items():
            held = inventory.take({name: holder})
            parameters = (each for each in held.parameters() if not torch.nn.parameter.is_lazy(each))
            self._shapes[name] = {tuple(each.shape) for each in parameters}
            modules = [each for module in held.modules.values() for each in module.modules()]
            self._buffers[name] = {key for each in modules for key, _ in each._buffers.items()} | {"_extra_state"}
            self._buffers[name] -= {key for each in modules for key, _ in each._parameters.items()}
            if held.optimizers:
                self._optimizing.add(name)

    def among(self, entries: Mapping[str, Entry]) -> Iterator[tuple[str, TensorRecord]]:
        """Yield each with the name that the script knows it by."""
        for name, entry in entries.items():
            for record in entry["tensors"] if name in self._state else ():
                if self._is_weight(name, record):
                    yield ".".join(map(str, (name, *record["place"]))), record

    def _is_weight(self, name: str, record: TensorRecord) -> bool:
        if any(str(part).rpartition(".")[2] in self._buffers[name] for part in record["place"]):
            return False
        if isinstance(self._state[name], (torch.nn.Module, torch.optim.Optimizer)):
            return True
        is_encoded = name in self._optimizing and str(record["place"][:1]).startswith("('#")
        return is_encoded or (record["shape"] in self._shapes[name] and "float" in record["dtype"])


def sums_gradients(modules: Iterable[torch.nn.Module]) -> bool:
    """Over gloo, torch 2.8's FSDP2 adds gradients up where it should average them, so the size scales the rate."""
    if torch.__version__ >= "2.9":
        return False
    sharded = (each for outer in modules for each in outer.modules() if inventory.is_a(each, "torch", "FSDPModule"))
    return any(weight.device.type == "cpu" for each in sharded for weight in each.parameters())


def refusal(source: object, weight: str, saved_size: int, size: int) -> RestoreError:
    return RestoreError(
        f"{source} is of {saved_size} ranks that each have their own {weight}, so going on with {size} would drop some "
        f"of them, or give a rank another's. Run it on {saved_size} ranks, without an elasticPolicy. Only weights and "
        "optimizer state that are equal on all ranks, or are DTensors on all of them, can change size"
    )
