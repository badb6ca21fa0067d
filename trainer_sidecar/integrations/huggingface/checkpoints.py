"""The Trainer's own checkpoints: writing one into rtj's folder, and making up for what the Trainer leaves out.

Of a model with PEFT adapters, the Trainer saves only the adapters. It can't load those of `add_adapter` again, and it
loses BatchNorm's statistics and any other weight that is trained. So for such a model, all that training changes is
saved once more, in `trained.pt`.
"""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_utils import SaveStrategy, _is_peft_model

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.integrations.patches import replaced

STATE_FILE = "trainer_state.json"
TRAINED_WEIGHTS_FILE = "trained.pt"


def needs_trained_weights_file(trainer: Any) -> bool:
    """Whether the model has adapters. FSDP and DeepSpeed are left to save the weights in their own ways."""
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    has_adapters = _is_peft_model(model) or getattr(model, "_hf_peft_config_loaded", False)
    is_whole = all(type(each) is torch.nn.Parameter for each in model.parameters() if each.requires_grad)
    return has_adapters and is_whole and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)


def write_trained_weights(trainer: Any, checkpoint: Path) -> None:
    if trainer.args.should_save:
        torch.save(
            {name: each.detach() for name, each in _trained_weights(trainer).items()}, checkpoint / TRAINED_WEIGHTS_FILE
        )


def load_trained_weights(trainer: Any, checkpoint: Path) -> None:
    saved, own = (
        torch.load(checkpoint / TRAINED_WEIGHTS_FILE, map_location="cpu", weights_only=True),
        _trained_weights(trainer),
    )
    if differing := sorted(saved.keys() ^ own.keys()):
        raise ValueError(f"the checkpoint and the model train different weights: only one has {differing[0]}")
    for name, each in own.items():
        if each.shape != saved[name].shape:
            raise ValueError(f"size mismatch for {name}: {tuple(saved[name].shape)}, not {tuple(each.shape)}")
        each.detach().copy_(saved[name])


def _trained_weights(trainer: Any) -> dict[str, torch.Tensor]:
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    found = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for path, module in model.named_modules():
        # Not all buffers: a quantized model keeps its frozen weights in them.
        if getattr(module, "track_running_stats", False):
            found.update(module.named_buffers(path, recurse=False))
    return found


def trainer_folder(restored: Restored) -> Path:
    """The part of one of rtj's checkpoints that the Trainer wrote."""
    return restored.path / f"checkpoint-{restored.step}"


def write(trainer: Any, folder: Path) -> None:
    """Save all that resuming needs. The user's `output_dir`, best checkpoint and hub are left alone."""
    args = copy.copy(trainer.args)
    args.output_dir = str(folder)
    args.save_strategy = SaveStrategy.NO  # or this checkpoint, which rtj will prune, could be noted as the best
    args.save_only_model = args.push_to_hub = args.save_on_each_node = False
    with replaced(trainer, "args", args):
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        if needs_trained_weights_file(trainer):
            write_trained_weights(trainer, folder / f"checkpoint-{trainer.state.global_step}")


def is_best_model_gone(checkpoint: Path) -> bool:
    """Whether the best model that `checkpoint` knows of has been deleted."""
    best = json.loads((checkpoint / STATE_FILE).read_text()).get("best_model_checkpoint")
    return best is not None and not Path(best).is_dir()


def newest_in(output_dir: str) -> str | None:
    """What `resume_from_checkpoint=True` means, without unfinished folders, and with no error if there is none."""
    finished = (state.parent for state in Path(output_dir).glob(f"checkpoint-*/{STATE_FILE}"))  # written last
    steps = {int(step): path for path in finished if (step := path.name.partition("-")[2]).isdecimal()}
    return str(steps[max(steps)]) if steps else None


def check_fit(model: Any, result: Any) -> None:
    """Raise if the loaded weights don't match `model`. The Trainer only warns, and would train from random ones."""
    missing = set(result.missing_keys) - set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {id(each) for name, each in parameters.items() if name not in missing}  # tied ones are saved once
    lacking = [name for name, each in parameters.items() if each.requires_grad and id(each) not in loaded]
    if lacking:
        raise ValueError(f"it lacks {len(lacking)} of the model's weights, such as {lacking[0]}")
    if extra := result.unexpected_keys:
        raise ValueError(f"the model lacks {len(extra)} of its weights, such as {extra[0]}")
