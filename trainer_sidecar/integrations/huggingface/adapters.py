"""The weights of a model with PEFT adapters, of which the Trainer saves only the adapters.

It can't load those of `add_adapter` again, and it loses any other weight that is trained, and BatchNorm's
statistics. So all that training changes is saved once more, in a file of ours.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import _is_peft_model

FILE = "trained.pt"


def need_a_file(trainer: Any) -> bool:
    """FSDP and DeepSpeed save and load the weights in their own ways."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    has_adapters = _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)
    is_whole = all(type(each) is torch.nn.Parameter for each in model.parameters() if each.requires_grad)
    return has_adapters and is_whole and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def write(trainer: Any, checkpoint: Path) -> None:
    if trainer.args.should_save:
        torch.save({name: each.detach() for name, each in _trained(trainer).items()}, checkpoint / FILE)


def load(trainer: Any, checkpoint: Path) -> None:
    saved, own = torch.load(checkpoint / FILE, map_location="cpu", weights_only=True), _trained(trainer)
    if differing := sorted(saved.keys() ^ own.keys()):
        raise ValueError(f"it and the model don't train the same weights: only one has {differing[0]}")
    for name, each in own.items():
        if each.shape != saved[name].shape:
            raise ValueError(f"size mismatch for {name}: {tuple(saved[name].shape)}, not {tuple(each.shape)}")
        each.detach().copy_(saved[name])


def _trained(trainer: Any) -> dict[str, torch.Tensor]:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    found = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for path, module in model.named_modules():
        # Not all buffers: a quantized model keeps its frozen weights in them.
        if getattr(module, "track_running_stats", False):
            found.update(module.named_buffers(path, recurse=False))
    return found
