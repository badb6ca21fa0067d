"""Plans, from a seed, which fault is due when."""

import itertools
import random
from typing import NamedTuple

RANK_FAULTS = ("rank-kill", "rank-error", "rank-signal", "rank-hang", "rank-freeze")
POD_FAULTS = ("pod-delete", "pod-force-delete", "pod-evict", "container-kill", "container-oom", "sidecar-kill")
NODE_FAULTS = (
    "preemption",
    "drain",
    "shutdown",
    "power-off",
    "partition",
    "cut-from-operator",
    "slow-node",
    "sick-node",
    "lost-gpus",
    "rejected-pods",
)
CONTROL_FAULTS = ("operator-kill", "api-server-kill")
KINDS = (*CONTROL_FAULTS, *NODE_FAULTS, *POD_FAULTS, *RANK_FAULTS)

_USUAL_SECONDS = (8.0, 25.0)
_SECONDS = {"api-server-kill": (0.0, 20.0), "slow-node": (20.0, 40.0)}
# Kubernetes itself notices a silent node only after 50 s.
_LONG_SILENCE_SECONDS, _LONG_SILENCE_SHARE = 70.0, 0.2


class Fault(NamedTuple):
    due: float  # seconds from the start
    kind: str
    seconds: float  # how long it lasts, if it is one that lasts
    pick: int  # chooses among the victims that there are by then


def plan(seed: int, count: int, seconds: float) -> list[Fault]:
    """Return equally many faults of each kind, one in each equal slot of the time.

    Control-plane faults may end an operator, so they all come in the first half. One operator then lives long enough
    for a leak to show.
    """
    chance = random.Random(seed)
    kinds = list(itertools.islice(itertools.cycle(KINDS), count))
    chance.shuffle(kinds)
    kinds.sort(key=lambda kind: kind not in CONTROL_FAULTS)
    early, late = kinds[: count // 2], kinds[count // 2 :]
    chance.shuffle(early)
    return [
        Fault((slot + chance.random()) * seconds / count, kind, _length(kind, chance), chance.randrange(2**30))
        for slot, kind in enumerate(early + late)
    ]


def _length(kind: str, chance: random.Random) -> float:
    if kind in ("power-off", "partition") and chance.random() < _LONG_SILENCE_SHARE:
        return _LONG_SILENCE_SECONDS
    return chance.uniform(*_SECONDS.get(kind, _USUAL_SECONDS))
