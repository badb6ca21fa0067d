"""One rank's part in deciding when all ranks save and stop, whoever owns the loop and whatever a save writes."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable, Collection

import torch.distributed as dist

from trainer_sidecar.distributed.consensus import StepConsensus, StoreVote, Vote, tally
from trainer_sidecar.distributed.control_group import ControlGroup, has_process_group
from trainer_sidecar.errors import SaveError
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE, LoopInfo, SaveSettings, Stopped, Stopping
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training import schedule
from trainer_sidecar.training.checkpointer import Saver, may_pass
from trainer_sidecar.training.data.workers import WorkerSignalBlocker
from trainer_sidecar.training.path_ownership import PathOwnership
from trainer_sidecar.training.schedule import seconds_between_saves
from trainer_sidecar.training.settings import Settings
from trainer_sidecar.training.stop_signal import StopSignalHandler
from trainer_sidecar.training.supervisor_client import SupervisorClient

_SHARE_AFTER_FAILURE = 0.1  # of the time between saves


class Coordinator:
    """Hears the stop signal and the supervisor from `listen` until `close`. Ranks can agree from `join` on."""

    def __init__(self, settings: Settings, objects: Collection[object] = (), data: object = None) -> None:
        self.settings = settings
        self.reporter = SupervisorClient(dist.get_rank() if has_process_group() else _rank_from_launcher())
        self.ownership = PathOwnership(settings, self.reporter, objects, data)
        self.control_group: ControlGroup  # from `form_team` on
        self.is_looping = False  # after the loop, a lost store only means that rank 0 was the first to exit
        self._cleanup = contextlib.ExitStack()
        self._signal: StopSignalHandler | None = None
        self._agreement: StepConsensus | None = None
        self._requests = 0
        self._fault_seconds: float | None = None
        self._deadline: float | None = None
        self._last_save_failed = False
        self._said_stopping = threading.Lock()
        self._has_stopped = self._is_closed = self._save_is_asked = False
        self._last_save = time.monotonic()

    def listen(self) -> None:
        self._cleanup.callback(self.reporter.close)
        self._cleanup.callback(
            WorkerSignalBlocker(self.settings.stop_signal).close
        )  # the job signals only a rank's main process
        if threading.current_thread() is threading.main_thread():
            self._signal = StopSignalHandler(self.settings.stop_signals, self._on_signal)
            self._cleanup.callback(self._signal.close)
        self.reporter.connect(self._on_settings)  # only now: hello says that the signal is safe to send
        if self._signal is None:
            self.reporter.warn("SignalsNotHeard", "Training is not on the main thread, so no signal can make it save")

    def form_team(self) -> ControlGroup:
        """A collective call."""
        self.control_group = control_group = ControlGroup()
        self._cleanup.callback(control_group.close)
        if control_group.size > 1:
            self.reporter.rank = control_group.rank
        return control_group

    def join(self) -> None:
        control_group = self.control_group
        ballots = (
            StoreVote(control_group.store, control_group.connect_to_store(), control_group.rank, control_group.size)
            if control_group.size > 1
            else None
        )
        self._agreement = StepConsensus(ballots, self._say_stopping, self._on_store_lost)
        self._cleanup.callback(self._agreement.close)
        self._agreement.ask(stop=self.is_signalled, requests=self._requests)

    def close(self, error: BaseException | None = None) -> None:
        self._is_closed = True
        try:
            self._cleanup.close()
        finally:
            self.ownership.release(error)

    def pass_on_signal(self) -> None:
        """After `close`: a signal that came too late for us goes to whoever had it before."""
        if self.is_signalled and self._signal and self._signal.received:
            signal.raise_signal(self._signal.received)

    @property
    def is_signalled(self) -> bool:
        return self._signal is not None and self._signal.received is not None and not self._has_stopped

    def tell_outlook(
        self, can_save: bool, last_step: int | None, constant_batch: bool = False, fixes_size: bool = False
    ) -> None:
        self._last_save_failed = not can_save
        self.reporter.send(LoopInfo(can_save and self._signal is not None, last_step, constant_batch, fixes_size))

    def restart_interval(self) -> None:
        self._last_save = time.monotonic()

    def ask_if_due(self, step_seconds: float, cost_seconds: float | None) -> None:
        """Rank 0 keeps the time. It asks as a step begins, so that the vote is over when the step is."""
        assert self._agreement is not None
        if self.control_group.rank == 0 and self.settings.path:
            interval = seconds_between_saves(self.settings.interval_seconds, cost_seconds, self._fault_seconds)
            if self._last_save_failed:
                interval = min(interval, max(_SHARE_AFTER_FAILURE * interval, schedule.SHORTEST_SECONDS))
            if time.monotonic() + step_seconds >= self._last_save + interval:
                self.restart_interval()
                self._agreement.ask(save=True)

    def share_of_saves(self, cost_seconds: float | None) -> float:
        """Of the training's time, for the saves that rtj schedules. An interval that the user chose is not counted."""
        if cost_seconds is None or self.settings.interval_seconds is not None:
            return 0.0
        return cost_seconds / seconds_between_saves(None, cost_seconds, self._fault_seconds)

    def ask_to_save_after_this_step(self) -> None:
        assert self._agreement is not None
        self._save_is_asked = True
        self._agreement.ask(save=True, here=True, waits=True)

    def ask_to_save_soon(self) -> None:
        assert self._agreement is not None
        self._agreement.ask(save=True)

    def calls_off_older_save(self, running_seconds: float, save_seconds: float | None) -> bool:
        """A collective call, at a stop."""
        return self.control_group.gather_broadcast(
            self._seconds_left,
            lambda lefts: schedule.calls_off_older_save(running_seconds, save_seconds, _least(lefts)),
        )

    def retry_last_save(self, saver: Saver, save: Callable[[], object], *, is_last: bool) -> None:
        """A collective call, after a save. If none will follow, it calls `save` until `saver` has no failure."""
        if not saver.failure:
            return
        if not (is_last or self.control_group.gather_broadcast(lambda: self.is_signalled, any)):
            return
        began, tries = time.monotonic(), 1

        def decide(lefts: list[float | None]) -> float | None:
            assert saver.failure is not None
            return schedule.pause_before_retry(tries, time.monotonic() - began, _least(lefts), may_pass(saver.failure))

        with telemetry.saving():
            while (
                saver.failure and (pause := self.control_group.gather_broadcast(self._seconds_left, decide)) is not None
            ):
                time.sleep(pause)
                save()
                tries += 1

    def require_saved(self, saver: Saver, step: int) -> None:
        """After `retry_last_save` and `stop_if_signalled`: the job must not succeed without its last save."""
        if saver.failure:
            message = f"Training has ended at step {step}, which could not be saved to {self.settings.path}"
            self.reporter.warn("LastSaveFailed", f"{message}: {saver.failure}")
            raise SaveError(f"{message}: {saver.failure}")

    @property
    def pace(self) -> int:
        assert self._agreement is not None
        return self._agreement.pace

    def wish_pace(self, steps: int, is_urgent: bool) -> None:
        """The wish goes into any later vote. An urgent one calls for a vote."""
        assert self._agreement is not None
        self._agreement.wished_pace = steps
        if is_urgent:
            self._agreement.ask(pace=True)

    def pass_boundary(self) -> Vote | None:
        """Return what was decided for this boundary, which includes a save. Every rank must pass the same ones."""
        assert self._agreement is not None
        if self.control_group.size == 1 and self.is_signalled:
            self._agreement.ask(stop=True)  # without waiting for the listening thread to be scheduled
        decided = self._agreement.pass_boundary()
        if decided and decided.waits:
            self._save_is_asked = False
        return decided

    def meet(self) -> Vote:
        """A boundary that all ranks are known to reach, where they can simply tell each other what they want."""
        assert self._agreement is not None
        decided = self._agreement.pass_boundary()
        stop, save = self.is_signalled or bool(decided and decided.stop), self._save_is_asked or bool(decided)
        wish = Vote(0, stop, save, waits=self._save_is_asked)
        self._save_is_asked = False
        return self.control_group.gather_broadcast(lambda: wish, tally)

    def begin_stopping(self) -> None:
        assert self._agreement is not None
        self._say_stopping()
        self._agreement.close()

    def stop_if_signalled(self, step: int, saved_step: int, *, is_agreed: bool = False) -> None:
        """A collective call, which raises `SystemExit` on all ranks if any of them has had the signal."""
        if not self.control_group.gather_broadcast(lambda: is_agreed or self.is_signalled, any):
            return
        self.begin_stopping()
        unsaved = "" if saved_step == step else f", but only {saved_step} steps are saved"
        self.reporter.log(f"Stopped on request at step {step}{unsaved}")
        self.reporter.send(Stopped(step))
        self._has_stopped = True
        raise SystemExit(STOPPED_EXIT_CODE)

    def _seconds_left(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.time()

    def _say_stopping(self) -> None:
        if self._said_stopping.acquire(blocking=False):
            self.ownership.mark_stopping()
            self.reporter.send(Stopping(self.is_signalled))

    def _on_signal(self) -> None:
        if self._signal and not self._is_closed:
            self._say_stopping()
        if agreement := self._agreement:
            agreement.ask(stop=True)

    def _on_settings(self, told: SaveSettings) -> None:
        self.settings = self.settings.updated(told)
        self._requests, self._fault_seconds, self._deadline = told.requests, told.fault_seconds, told.deadline
        if agreement := self._agreement:
            agreement.ask(requests=told.requests)

    def _on_store_lost(self, error: Exception) -> None:
        if self.is_looping:
            cause = str(error).partition("\n")[0]
            self.reporter.warn("StoreLost", f"Ranks can no longer agree on a step to save or stop at: {cause}")


def _least(values: list[float | None]) -> float | None:
    return min((each for each in values if each is not None), default=None)


def _rank_from_launcher() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
