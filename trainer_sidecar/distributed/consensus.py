"""What ranks vote on, and how the votes add up. No I/O.

Rounds of voting, on the process group's store. A round costs each rank a fixed number of small requests.

How ranks settle on one boundary between steps at which to save or stop, without a collective in ordinary steps.

A rank that wants something opens a round. In every rank a thread then wakes, holds the main thread short of its next
boundary, and votes for that boundary. The latest one wins, so no rank has passed it. The main thread can't be the one
to vote: it may be inside a collective, waiting for a rank that is being held.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from trainer_sidecar.distributed.safe_pickle import allow_unpickling


@allow_unpickling
class Vote(NamedTuple):
    """One rank's wishes or, added up, the decision of all."""

    boundary: int  # the first boundary between steps that the rank has not passed
    stop: bool = False
    save: bool = False
    requests: int = 0  # the supervisor's count of requests to save
    waits: bool = False  # training is not to go on before the save is committed
    pace: int = 0  # the steps between snapshots; 0 is no opinion


def tally(votes: Iterable[Vote]) -> Vote:
    """Do all that anyone wants, at the first boundary that nobody has passed."""
    boundaries, stops, saves, requests, waits, paces = zip(*votes, strict=True)
    return Vote(max(boundaries), any(stops), any(saves), max(requests), any(waits), max(paces))


def encode(vote: Vote) -> str:
    return ",".join(str(int(field)) for field in vote) + ";"


def decode(text: str) -> list[Vote]:
    fields = (map(int, vote.split(",")) for vote in text.split(";")[:-1])
    return [
        Vote(boundary, bool(stop), bool(save), requests, bool(waits), pace)
        for boundary, stop, save, requests, waits, pace in fields
    ]


VOTE_TIMEOUT = timedelta(seconds=20)
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_VOID = "void"


class StoreVote:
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
        self._own.append(f"{round_}/votes", encode(vote))
        if self._own.add(f"{round_}/voters", 1) == self._size:
            proposal = encode(tally(decode(self._own.get(f"{round_}/votes").decode())))
            for name in ("opened", "votes", "voters", "decision"):  # everyone is done with the round before
                self._own.delete_key(f"{round_ - 1}/{name}")
        else:
            self._wait(f"{round_}/decision", VOTE_TIMEOUT)
            proposal = _VOID
        decision = self._own.compare_set(f"{round_}/decision", "", proposal).decode()  # the first proposal stands
        return None if decision == _VOID else decode(decision)[0]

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


_LEAVE_SECONDS = 2.0  # only spent when the store's host has gone silent


class StepConsensus:
    """`ballots` is None for a rank that trains alone. `on_stop` and `on_broken` may be called from any thread."""

    def __init__(
        self, ballots: StoreVote | None, on_stop: Callable[[], None], on_broken: Callable[[Exception], None]
    ) -> None:
        self._ballots = ballots
        self._on_stop = on_stop
        self._on_broken = on_broken
        self._changed = threading.Condition(threading.Lock())
        self._boundary = 0
        self._round = 0
        self._decisions: dict[int, Vote] = {}
        self._wants_stop = self._wants_save = self._stop_is_decided = False
        self._requests = self._requests_served = 0
        self.pace = 1  # of snapshots, from the last boundary on
        self._paces: dict[int, int] = {}
        self.wished_pace = 0
        self._wants_pace = self._wants_to_wait = False
        self._is_voting = self._waits_for_round = self._is_closed = False
        self._thread = threading.Thread(target=self._take_part, name="rtj-agreement", daemon=True)
        if ballots:
            self._thread.start()

    def ask(
        self,
        *,
        stop: bool = False,
        save: bool = False,
        requests: int = 0,
        here: bool = False,
        waits: bool = False,
        pace: bool = False,
    ) -> None:
        """Ask for something at the earliest boundary. With `here`, this rank doesn't pass one before it has voted."""
        with self._changed:
            self._wants_stop |= stop
            # Whatever is decided includes a save.
            self._wants_save |= save and not any(each.waits or not waits for each in self._decisions.values())
            self._wants_to_wait |= waits and self._wants_save
            self._wants_pace |= pace
            self._requests = max(self._requests, requests)
            if self._is_closed or not self._has_wishes():
                return
            if self._ballots is None:
                self._adopt(self._vote())
                return
            self._waits_for_round |= here
            if self._is_voting:
                return  # the thread opens the next round
            ballots, round_ = self._ballots, self._round
        try:
            ballots.open(round_)
        except Exception as error:
            self._give_up(error)

    def pass_boundary(self) -> Vote | None:
        """Return what was decided for this boundary. Every rank must pass the same boundaries."""
        with self._changed:
            while (self._is_voting or self._waits_for_round) and not self._is_closed:
                self._changed.wait()
            self.pace = self._paces.pop(self._boundary, self.pace)
            self._boundary += 1
            return self._decisions.pop(self._boundary - 1, None)

    def close(self) -> None:
        """End the thread: one that came back from the store while Python shuts down would abort the process."""
        with self._changed:
            self._is_closed = True
            round_, is_voting = self._round, self._is_voting
            self._changed.notify_all()
        if self._ballots and self._thread.is_alive():
            # From a thread, because a request to a silent host would block for minutes.
            waker = threading.Thread(target=_interrupt, args=(self._ballots, round_, is_voting), daemon=True)
            waker.start()
            self._thread.join(_LEAVE_SECONDS)
            waker.join(_LEAVE_SECONDS)
        if not self._thread.is_alive():
            self._ballots = None  # or rank 0 would go on hosting a store that the script has destroyed

    def _take_part(self) -> None:
        assert self._ballots is not None
        try:
            while self._hold_round(self._ballots):
                pass
        except Exception as error:
            self._give_up(error)

    def _hold_round(self, ballots: StoreVote) -> bool:
        ballots.wait_for_round(self._round)
        with self._changed:
            if self._is_closed:
                return False
            self._is_voting = True
            vote = self._vote()
        decision = ballots.vote(self._round, vote)
        with self._changed:
            if decision:
                self._adopt(decision)
            self._round += 1
            self._is_voting = False
            self._waits_for_round &= decision is not None and self._has_wishes()
            self._changed.notify_all()
            if self._is_closed:
                return False
            goes_again = self._has_wishes()
        if goes_again:
            ballots.open(self._round)
        return True

    def _has_wishes(self) -> bool:
        if self._stop_is_decided:
            return False
        return self._wants_stop or self._wants_save or self._wants_pace or self._requests > self._requests_served

    def _vote(self) -> Vote:
        wishes = self._wants_stop, self._wants_save, self._requests, self._wants_to_wait, self.wished_pace
        return Vote(self._boundary, *wishes)

    def _adopt(self, decision: Vote) -> None:
        self._wants_pace = False
        if decision.pace:
            self._paces[decision.boundary] = decision.pace
        if not (decision.stop or decision.save or decision.requests > self._requests_served):
            return
        self._decisions[decision.boundary] = tally([decision, self._decisions.get(decision.boundary, decision)])
        self._wants_to_wait &= not decision.waits
        self._wants_save = self._wants_to_wait
        self._requests_served = max(self._requests_served, decision.requests)
        if decision.stop and not self._stop_is_decided:
            self._stop_is_decided = True
            self._on_stop()

    def _give_up(self, error: Exception) -> None:
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
            self._changed.notify_all()
        if not was_closed:
            self._on_broken(error)


def _interrupt(ballots: StoreVote, round_: int, is_voting: bool) -> None:
    with contextlib.suppress(Exception):  # a store that is gone has woken the thread already
        ballots.interrupt(round_, is_voting)
