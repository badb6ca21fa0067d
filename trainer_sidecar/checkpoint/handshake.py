"""Giving the ranks a name for this run of theirs, on a store that may still hold an earlier run's keys.

torchrun keeps its store across restarts, and a group that finds a dead rank's address there fails to form. So a rank
trusts only the answer to a number that it has just made up, and rank 0 only an echo of its own.
"""

from __future__ import annotations

import os
import time
from typing import Any

# What ranks can do together. After an upgrade, a job's new pods train with ones that have an earlier release's code.
FIRST_LEVEL = 1  # which knows nothing of levels
LEVEL = 3  # adds snapshots, saves in the background, a path's owner, the check of the weights and retries of a save

_FIRST_PAUSE_SECONDS = 0.0002
_LONGEST_PAUSE_SECONDS = 0.05


def name_run(store: Any, rank: int, size: int) -> tuple[str, int]:
    """Return the name, and `LEVEL` if all ranks have it. Unlike ones can share only `FIRST_LEVEL`."""
    made_up = os.urandom(8).hex()
    if rank == 0:
        store.set(f"rtj/{made_up}/asks", "1")
        _answer_everyone(store, made_up, size)
        keys = [f"rtj/{made_up}/level-{LEVEL}/{other}" for other in range(1, size)]
        level = LEVEL if store.check(keys) else FIRST_LEVEL
        store.set(f"rtj/{made_up}/level", str(level))
        return made_up, level
    store.set(f"rtj/says/{rank}", made_up)
    run: str = store.get(f"rtj/answer/{made_up}").decode()
    store.set(f"rtj/{run}/level-{LEVEL}/{rank}", "")
    store.set(f"rtj/says/{rank}", run)
    return run, int(store.get(f"rtj/{run}/level")) if store.check([f"rtj/{run}/asks"]) else FIRST_LEVEL


def _answer_everyone(store: Any, run: str, size: int) -> None:
    waiting = [f"rtj/says/{rank}" for rank in range(1, size)]
    answered = {run}
    pause, deadline = _FIRST_PAUSE_SECONDS, time.monotonic() + store.timeout.total_seconds()
    while True:
        said = dict(zip(waiting, (value.decode() for value in store.multi_get(waiting)), strict=True))
        if unanswered := set(said.values()) - answered:
            store.multi_set([f"rtj/answer/{number}" for number in unanswered], [run] * len(unanswered))
            answered |= unanswered
        waiting = [key for key, number in said.items() if number != run]
        if not waiting:
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"{len(waiting)} of {size} ranks have not entered Training, which all of them must")
        time.sleep(pause)  # a store can wait for a key to appear, but not for it to change
        pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
