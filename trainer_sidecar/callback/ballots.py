"""Rounds of voting, on the process group's store. A round costs each rank a fixed number of small requests."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

from trainer_sidecar.callback import votes
from trainer_sidecar.callback.votes import Vote

VOTE_TIMEOUT = timedelta(seconds=20)
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_VOID = "void"


class Ballots:
    """`wait_for_round` and `vote` belong to one thread. Any other may call `open` and `interrupt`."""

    def __init__(self, shared: Any, own: Any, rank: int, size: int) -> None:
        """Two connections to one store: a wait occupies its connection, so the voting thread has its `own`."""
        self._shared = shared
        self._own = own
        self._rank = rank
        self._size = size

    def open(self, round_: int) -> None:
        if self._shared.add(f"{round_}/opened", 1) == 1:
            # A key for each rank, so that a rank that leaves can wake its own thread and no other.
            self._shared.multi_set([f"{round_}/call/{rank}" for rank in range(self._size)], ["1"] * self._size)

    def wait_for_round(self, round_: int) -> None:
        key = f"{round_}/call/{self._rank}"
        while not self._wait(key, _LONGEST_WAIT):
            pass
        self._own.delete_key(key)

    def vote(self, round_: int, vote: Vote) -> Vote | None:
        """Return the decision, or None if the round is void because a rank has not voted. All ranks get the same."""
        self._own.append(f"{round_}/votes", votes.encode(vote))
        if self._own.add(f"{round_}/voters", 1) == self._size:
            proposal = votes.encode(votes.tally(votes.decode(self._own.get(f"{round_}/votes").decode())))
            for name in ("opened", "votes", "voters", "decision"):  # everyone is done with the round before
                self._own.delete_key(f"{round_ - 1}/{name}")
        else:
            self._wait(f"{round_}/decision", VOTE_TIMEOUT)
            proposal = _VOID
        decision = self._own.compare_set(f"{round_}/decision", "", proposal).decode()  # the first proposal stands
        return None if decision == _VOID else votes.decode(decision)[0]

    def interrupt(self, round_: int, is_voting: bool) -> None:
        if is_voting:
            self._shared.compare_set(f"{round_}/decision", "", _VOID)
        else:
            self._shared.set(f"{round_}/call/{self._rank}", "1")

    def _wait(self, key: str, timeout: timedelta) -> bool:
        try:
            self._own.wait([key], timeout)
        except RuntimeError as error:
            if "timeout" not in str(error).lower():  # each kind of store has its own class for it
                raise
            return False
        return True
