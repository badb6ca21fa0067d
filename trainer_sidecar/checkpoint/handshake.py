"""Giving the ranks a name for this run of theirs, on a store that may still hold an earlier run's keys.

torchrun keeps its store across restarts, and a group that finds a dead rank's address there fails to form. So a rank
trusts only the answer to a number that it has just made up, and rank 0 only an echo of its own.
"""

from __future__ import annotations

import os
import time
from typing import Any

_FIRST_PAUSE_SECONDS = 0.0002
_LONGEST_PAUSE_SECONDS = 0.05


def name_run(store: Any, rank: int, size: int) -> str:
    made_up = os.urandom(8).hex()
    if rank == 0:
        _answer_everyone(store, made_up, size)
        return made_up
    store.set(f"rtj/says/{rank}", made_up)
    run: str = store.get(f"rtj/answer/{made_up}").decode()
    store.set(f"rtj/says/{rank}", run)
    return run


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
