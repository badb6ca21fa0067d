"""The Trainer's own checkpoints: writing one where we want it, and the checks that it leaves out."""

from __future__ import annotations

import copy
import json
from pathlib import Path
from typing import Any

from transformers.trainer_utils import SaveStrategy

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.integrations.huggingface import adapters
from trainer_sidecar.integrations.patches import replaced


def inside(found: Restored) -> Path:
    return found.path / f"checkpoint-{found.step}"


def write(trainer: Any, folder: Path) -> None:
    """Save all that resuming needs. The user's `output_dir`, best checkpoint and hub are left alone."""
    args = copy.copy(trainer.args)
    args.output_dir = str(folder)
    args.save_strategy = SaveStrategy.NO  # or this one, which we will prune, could be noted as the best
    args.save_only_model = args.push_to_hub = args.save_on_each_node = False
    with replaced(trainer, "args", args):
        trainer._save_checkpoint(trainer.model_wrapped, trial=None)
        if adapters.need_a_file(trainer):
            adapters.write(trainer, folder / f"checkpoint-{trainer.state.global_step}")


def has_lost_the_best(found: Restored) -> bool:
    best = json.loads((inside(found) / "trainer_state.json").read_text()).get("best_model_checkpoint")
    return best is not None and not Path(best).is_dir()


def newest_in(output_dir: str) -> str | None:
    """What `resume_from_checkpoint=True` means, without unfinished folders, and with no error if there is none."""
    finished = (state.parent for state in Path(output_dir).glob("checkpoint-*/trainer_state.json"))  # written last
    steps = {int(step): path for path in finished if (step := path.name.partition("-")[2]).isdecimal()}
    return str(steps[max(steps)]) if steps else None


def check_fit(model: Any, result: Any) -> None:
    """The Trainer only warns of weights that don't match, and would train on from random ones."""
    missing = set(result.missing_keys) - set(getattr(model, "_keys_to_ignore_on_save", None) or ())
    parameters = dict(model.named_parameters(remove_duplicate=False))
    loaded = {
        id(parameter) for name, parameter in parameters.items() if name not in missing
    }  # tied ones are saved once
    lacking = [name for name, each in parameters.items() if each.requires_grad and id(each) not in loaded]
    if lacking:
        raise ValueError(f"it lacks {len(lacking)} of the model's weights, such as {lacking[0]}")
    if extra := result.unexpected_keys:
        raise ValueError(f"the model lacks {len(extra)} of its weights, such as {extra[0]}")
