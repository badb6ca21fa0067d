"""Seeded mixes of the ingredients, each with its faults."""

import itertools
import random
from dataclasses import dataclass

from tests.integration.training.differential.ingredients import (
    DTYPES,
    EXTRAS,
    LAYOUTS,
    LOADERS,
    OPTIMIZERS,
    SCHEDULERS,
    STEPS,
)

FAULTS = 2
SOURCES = ("memory", "peer", "storage")

# What no resume could make exact, and words that its refusal must have.
FLAWS = {
    "the optimizer is not in state": "optimizer",
    "a second optimizer is not in state": "optimizer",
    "the loader keeps its iterator": "persistent_workers=True",
}


@dataclass(frozen=True)
class Fault:
    source: str
    resumes_at: int  # finished steps
    strikes_at: int  # finished steps too: it comes in the next one
    is_after_the_update: bool


@dataclass(frozen=True)
class Case:
    seed: int
    layout: str
    optimizer: str
    scheduler: str
    dtype: str
    extra: str
    loader: str
    faults: tuple[Fault, ...]
    flaw: str | None = None


def works_in_torch(layout, optimizer, scheduler, dtype, extra, loader):
    is_sharded = LAYOUTS[layout].is_sharded
    return not (
        (is_sharded and (optimizer in ("adafactor", "zero") or extra in ("scaler", "swa")))
        or (layout == "fsdp1" and (optimizer == "master weights" or extra == "ema"))
        or (layout in ("experts", "local sgd") and (optimizer == "zero" or extra == "scaler"))
        or (extra == "scaler" and (dtype == "bf16" or optimizer == "zero"))
        or (optimizer == "a group added later" and scheduler not in ("none", "step"))
        or (layout in ("local sgd", "fsdp1") and loader.startswith("global batch"))
    )


def faults_from(choices):
    faults, step = [], 0
    for last in (STEPS - 4, STEPS - 1):
        source, step = choices.choice(SOURCES), choices.randint(step + 1, last)
        lost = choices.randint(0, min(2, STEPS - 1 - step)) if source == "storage" else 0
        faults.append(Fault(source, step, step + lost, choices.random() < 0.5))
    return tuple(faults)


def cases_from(seed):
    """Return enough cases to cover each ingredient, and one more for each flaw."""
    choices = random.Random(seed)
    kinds = [list(each) for each in (LAYOUTS, OPTIMIZERS, SCHEDULERS, DTYPES, EXTRAS, LOADERS)]
    uses = [dict.fromkeys(kind, 0) for kind in kinds]
    cases = []
    while not all(all(each.values()) for each in uses):
        rarest_first = [sorted(each, key=lambda name: each[name] + choices.random()) for each in uses]
        if len(cases) % 2:  # so that no kind always has to give way
            mixes = (mix[::-1] for mix in itertools.product(*rarest_first[::-1]))
        else:
            mixes = itertools.product(*rarest_first)
        mix = next(mix for mix in mixes if works_in_torch(*mix))
        for each, name in zip(uses, mix, strict=True):
            each[name] += 1
        cases.append(Case(choices.randrange(10**6), *mix, faults_from(choices)))
    for flaw in FLAWS:
        mix = choices.choice(["ddp", "fsdp2"]), choices.choice(["sgd", "adamw"]), "none", "fp32", "none", "shuffled"
        cases.append(Case(choices.randrange(10**6), *mix, (Fault("storage", 5, 5, False),) * FAULTS, flaw))
    return cases
