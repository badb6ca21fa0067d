"""Agreeing on one step boundary at which all ranks save or stop, with no collective call in ordinary steps.

A rank that has a request opens a round of voting on the store. That wakes a thread in every rank. The thread keeps
its rank's main thread from passing the next boundary, and votes for that boundary. The latest boundary wins, so no
rank has passed it. The main thread can't cast the vote itself: it may be inside a collective call, waiting for a rank
that is being held at a boundary.

Votes also carry the snapshot interval, since ranks must snapshot the same steps and so change it at one boundary.

`Vote` and `tally` are pure, `StoreVote` holds a round on the store, and `StepConsensus` is what a rank uses.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, NamedTuple

from trainer_sidecar.distributed.safe_pickle import allow_unpickling

VOTE_TIMEOUT = timedelta(seconds=20)
_LONGEST_WAIT = timedelta(days=20)  # the store counts milliseconds in 32 bits
_CLOSE_SECONDS = 2.0  # only spent when the store's host has gone silent
_VOID = "void"


@allow_unpickling
class Vote(NamedTuple):
    """One rank's requests or, after `tally`, the decision of all ranks."""

    boundary: int  # the first step boundary that the rank has not passed
    stop: bool = False
    save: bool = False
    save_requests: int = 0  # the supervisor's count of requests to save
    blocking: bool = False  # training must wait until the save is committed
    snapshot_interval: int = 0  # in steps; 0 is no opinion


def tally(votes: Iterable[Vote]) -> Vote:
    """Grant every request, at the first boundary that no rank has passed. The longest snapshot interval wins."""
    boundaries, stops, saves, save_requests, blocking, intervals = zip(*votes, strict=True)
    return Vote(max(boundaries), any(stops), any(saves), max(save_requests), any(blocking), max(intervals))


def encode(vote: Vote) -> str:
    return ",".join(str(int(field)) for field in vote) + ";"


def decode(text: str) -> list[Vote]:
    """Parse any number of encoded votes, as the store has appended them."""
    fields = (map(int, vote.split(",")) for vote in text.split(";")[:-1])
    return [
        Vote(boundary, bool(stop), bool(save), save_requests, bool(blocking), interval)
        for boundary, stop, save, save_requests, blocking, interval in fields
    ]


class StoreVote:
    """Numbered rounds of voting on a store. A round costs each rank a fixed number of small requests.

    `wait_for_round` and `vote` belong to one thread. A wait occupies its connection, so that thread uses the
    connection `own`. Any other thread may call `open` and `interrupt`, which use `shared`.
    """

    def __init__(self, shared: Any, own: Any, rank: int, size: int) -> None:
        self._shared = shared
        self._own = own
        self._rank = rank
        self._size = size

    def open(self, round_: int) -> None:
        """Call all ranks to vote, unless another rank has already opened this round."""
        if self._shared.add(f"{round_}/opened", 1) == 1:
            # Each rank has its own key, so that a rank that leaves can wake its own thread and no other.
            self._shared.multi_set([f"{round_}/call/{rank}" for rank in range(self._size)], ["1"] * self._size)

    def wait_for_round(self, round_: int) -> None:
        key = f"{round_}/call/{self._rank}"
        while not self._wait(key, _LONGEST_WAIT):
            pass
        self._own.delete_key(key)

    def vote(self, round_: int, vote: Vote) -> Vote | None:
        """Return the decision, or None if a rank has not voted in time. All ranks get the same answer."""
        self._own.append(f"{round_}/votes", encode(vote))
        if self._own.add(f"{round_}/voters", 1) == self._size:
            proposal = encode(tally(decode(self._own.get(f"{round_}/votes").decode())))
            for name in ("opened", "votes", "voters", "decision"):  # every rank is done with the round before
                self._own.delete_key(f"{round_ - 1}/{name}")
        else:
            self._wait(f"{round_}/decision", VOTE_TIMEOUT)
            proposal = _VOID
        decision = self._own.compare_set(f"{round_}/decision", "", proposal).decode()  # the first proposal stands
        return None if decision == _VOID else decode(decision)[0]

    def interrupt(self, round_: int, is_voting: bool) -> None:
        """Wake this rank's voting thread. A round that it is voting in becomes void, unless it is decided."""
        if is_voting:
            self._shared.compare_set(f"{round_}/decision", "", _VOID)
        else:
            self._shared.set(f"{round_}/call/{self._rank}", "1")

    def _wait(self, key: str, timeout: timedelta) -> bool:
        try:
            self._own.wait([key], timeout)
        except RuntimeError as error:
            if "timeout" not in str(error).lower():  # each kind of store has its own class for a timeout
                raise
            return False
        return True


class StepConsensus:
    """One rank's requests, its voting thread, and the decisions for the boundaries that lie ahead.

    The `request_*` methods may be called from any thread, and `pass_boundary` from the one that trains. `voting` is
    None for a rank that trains alone. `on_stop` and `on_store_lost` may be called from any thread.
    """

    def __init__(
        self, voting: StoreVote | None, on_stop: Callable[[], None], on_store_lost: Callable[[Exception], None]
    ) -> None:
        self.snapshot_interval = 1  # in force since the last boundary
        self._voting = voting
        self._on_stop = on_stop
        self._on_store_lost = on_store_lost
        self._changed = threading.Condition(threading.Lock())
        self._boundary = 0
        self._round = 0
        self._decisions: dict[int, Vote] = {}  # by boundary
        self._intervals: dict[int, int] = {}  # by boundary
        self._wants_stop = self._wants_save = self._wants_blocking_save = self._wants_interval = False
        self._proposed_interval = 0
        self._save_requests = self._save_requests_served = 0
        self._is_stop_decided = self._is_voting = self._is_closed = False
        self._must_vote_before_boundary = False
        self._thread = threading.Thread(target=self._vote_until_closed, name="rtj-consensus", daemon=True)
        if voting:
            self._thread.start()

    def request_stop(self) -> None:
        """Ask all ranks to save and stop at the earliest boundary."""
        with self._changed:
            self._wants_stop = True
        self._call_vote()

    def request_save(self, *, blocking: bool = False) -> None:
        """Ask for a save at the earliest boundary.

        With `blocking`, this rank passes no boundary before the vote, and training waits until the save is committed.
        """
        with self._changed:
            # Every decision includes a save, so one that lies ahead may serve this request too.
            self._wants_save |= not any(each.blocking or not blocking for each in self._decisions.values())
            self._wants_blocking_save |= blocking and self._wants_save
            self._must_vote_before_boundary |= blocking and self._voting is not None and self._has_requests()
        self._call_vote()

    def request_saves_up_to(self, count: int) -> None:
        """Pass on the supervisor's count of requests to save. A new count causes one save, whichever ranks hear it."""
        with self._changed:
            self._save_requests = max(self._save_requests, count)
        self._call_vote()

    def propose_snapshot_interval(self, steps: int, *, call_vote: bool) -> None:
        """Put `steps` into all of this rank's later votes, and with `call_vote` open a round for it."""
        self._proposed_interval = steps
        if call_vote:
            with self._changed:
                self._wants_interval = True
            self._call_vote()

    def pass_boundary(self) -> Vote | None:
        """Return the decision for this boundary, if there is one. Every rank must pass the same boundaries."""
        with self._changed:
            while (self._is_voting or self._must_vote_before_boundary) and not self._is_closed:
                self._changed.wait()
            self.snapshot_interval = self._intervals.pop(self._boundary, self.snapshot_interval)
            self._boundary += 1
            return self._decisions.pop(self._boundary - 1, None)

    def close(self) -> None:
        """End the voting thread. If it came back from the store while Python shuts down, the process would abort."""
        with self._changed:
            self._is_closed = True
            round_, is_voting = self._round, self._is_voting
            self._changed.notify_all()
        if self._voting and self._thread.is_alive():
            # From another thread, because a request to a silent host would block for minutes.
            waker = threading.Thread(target=_interrupt, args=(self._voting, round_, is_voting), daemon=True)
            waker.start()
            self._thread.join(_CLOSE_SECONDS)
            waker.join(_CLOSE_SECONDS)
        if not self._thread.is_alive():
            self._voting = None  # or rank 0 would go on hosting a store that the script has destroyed

    def _call_vote(self) -> None:
        """Open a round if this rank has requests. A rank that trains alone decides at once."""
        with self._changed:
            if self._is_closed or not self._has_requests():
                return
            if self._voting is None:
                self._adopt(self._own_vote())
                return
            if self._is_voting:
                return  # the voting thread opens the next round
            voting, round_ = self._voting, self._round
        try:
            voting.open(round_)
        except Exception as error:
            self._close_after_store_error(error)

    def _vote_until_closed(self) -> None:
        assert self._voting is not None
        try:
            while self._vote_in_next_round(self._voting):
                pass
        except Exception as error:
            self._close_after_store_error(error)

    def _vote_in_next_round(self, voting: StoreVote) -> bool:
        """Return False once the consensus is closed."""
        voting.wait_for_round(self._round)
        with self._changed:
            if self._is_closed:
                return False
            self._is_voting = True
            vote = self._own_vote()
        decision = voting.vote(self._round, vote)
        with self._changed:
            if decision:
                self._adopt(decision)
            self._round += 1
            self._is_voting = False
            self._must_vote_before_boundary &= decision is not None and self._has_requests()
            self._changed.notify_all()
            if self._is_closed:
                return False
            has_requests_left = self._has_requests()
        if has_requests_left:
            voting.open(self._round)
        return True

    def _has_requests(self) -> bool:
        if self._is_stop_decided:
            return False
        has_new_count = self._save_requests > self._save_requests_served
        return self._wants_stop or self._wants_save or self._wants_interval or has_new_count

    def _own_vote(self) -> Vote:
        return Vote(
            self._boundary,
            self._wants_stop,
            self._wants_save,
            self._save_requests,
            self._wants_blocking_save,
            self._proposed_interval,
        )

    def _adopt(self, decision: Vote) -> None:
        """Store `decision` for its boundary, and drop the requests that it grants."""
        self._wants_interval = False
        if decision.snapshot_interval:
            self._intervals[decision.boundary] = decision.snapshot_interval
        if not (decision.stop or decision.save or decision.save_requests > self._save_requests_served):
            return
        self._decisions[decision.boundary] = tally([decision, self._decisions.get(decision.boundary, decision)])
        self._wants_blocking_save &= not decision.blocking
        self._wants_save = self._wants_blocking_save
        self._save_requests_served = max(self._save_requests_served, decision.save_requests)
        if decision.stop and not self._is_stop_decided:
            self._is_stop_decided = True
            self._on_stop()

    def _close_after_store_error(self, error: Exception) -> None:
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
            self._changed.notify_all()
        if not was_closed:
            self._on_store_lost(error)


def _interrupt(voting: StoreVote, round_: int, is_voting: bool) -> None:
    with contextlib.suppress(Exception):  # a store that is gone has woken the thread already
        voting.interrupt(round_, is_voting)
