"""One rank's part in deciding when all ranks save and stop, whoever owns the loop and whatever a save writes."""

from __future__ import annotations

import contextlib
import os
import threading
import time

import torch.distributed as dist

from trainer_sidecar.callback.agreement import Agreement
from trainer_sidecar.callback.ballots import Ballots
from trainer_sidecar.callback.reporter import Reporter
from trainer_sidecar.callback.schedule import seconds_between_saves
from trainer_sidecar.callback.settings import Settings
from trainer_sidecar.callback.signals import StopSignal
from trainer_sidecar.callback.votes import Vote, tally
from trainer_sidecar.callback.workers import Shield
from trainer_sidecar.checkpoint.team import Team, has_process_group
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE, Outlook, SaveSettings, Stopped, Stopping


class Coordinator:
    """Hears the stop signal and the supervisor from `listen` until `close`. Ranks can agree from `join` on."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.reporter = Reporter(dist.get_rank() if has_process_group() else _rank_from_launcher())
        self.team: Team  # from `form_team` on
        self.is_looping = False  # after the loop, a lost store only means that rank 0 was the first to exit
        self._cleanup = contextlib.ExitStack()
        self._signal: StopSignal | None = None
        self._agreement: Agreement | None = None
        self._requests = 0
        self._fault_seconds: float | None = None
        self._said_stopping = threading.Lock()
        self._has_stopped = self._is_closed = self._save_is_asked = False
        self._last_save = time.monotonic()

    def listen(self) -> None:
        self._cleanup.callback(self.reporter.close)
        self._cleanup.callback(Shield(self.settings.stop_signal).close)
        if threading.current_thread() is threading.main_thread():
            self._signal = StopSignal(self.settings.stop_signal, self._on_signal)
            self._cleanup.callback(self._signal.close)
        self.reporter.connect(self._on_settings)  # only now: hello says that the signal is safe to send
        if self._signal is None:
            self.reporter.warn("SignalsNotHeard", "Training is not on the main thread, so no signal can make it save")
        elif not self.settings.hears_the_job:
            self.reporter.warn(
                "StopSignalDiffers",
                f"The script saves on {self.settings.stop_signal.name}, but the job stops it with "
                f"{self.settings.job_signal}: leave out stop_signal, or set preemption.signal to the same",
            )

    def form_team(self) -> Team:
        """A collective call."""
        self.team = team = Team()
        self._cleanup.callback(team.close)
        if team.size > 1:
            self.reporter.rank = team.rank
        return team

    def join(self) -> None:
        team = self.team
        ballots = Ballots(team.store, team.connect_to_store(), team.rank, team.size) if team.size > 1 else None
        self._agreement = Agreement(ballots, self._say_stopping, self._on_store_lost)
        self._cleanup.callback(self._agreement.close)
        self._agreement.ask(stop=self.is_signalled, requests=self._requests)

    def close(self) -> None:
        self._is_closed = True
        self._cleanup.close()

    @property
    def is_signalled(self) -> bool:
        return self._signal is not None and self._signal.received and not self._has_stopped

    def tell_outlook(self, can_save: bool, last_step: int | None, constant_batch: bool = False) -> None:
        would_hear = self._signal is not None and self.settings.hears_the_job
        self.reporter.send(Outlook(can_save and would_hear, last_step, constant_batch))

    def restart_interval(self) -> None:
        self._last_save = time.monotonic()

    def ask_if_due(self, step_seconds: float, cost_seconds: float | None) -> None:
        """Rank 0 keeps the time. It asks as a step begins, so that the vote is over when the step is."""
        assert self._agreement is not None
        if self.team.rank == 0 and self.settings.path:
            interval = seconds_between_saves(self.settings.interval_seconds, cost_seconds, self._fault_seconds)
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
        self._agreement.ask(save=True, here=True, waits=self.team.is_up_to_date)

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
        if self.team.size == 1 and self.is_signalled:
            self._agreement.ask(stop=True)  # without waiting for the listening thread to be scheduled
        decided = self._agreement.pass_boundary()
        if decided and (decided.waits or not self.team.is_up_to_date):
            self._save_is_asked = False
        return decided

    def meet(self) -> Vote:
        """A boundary that all ranks are known to reach, where they can simply tell each other what they want."""
        assert self._agreement is not None
        decided = self._agreement.pass_boundary()
        wish = Vote(0, self.is_signalled or bool(decided and decided.stop), self._save_is_asked or bool(decided))
        self._save_is_asked = False
        return self.team.agree(lambda: wish, tally)

    def begin_stopping(self) -> None:
        assert self._agreement is not None
        self._say_stopping()
        self._agreement.close()

    def stop_if_signalled(self, step: int, saved_step: int, *, is_agreed: bool = False) -> None:
        """A collective call, which raises `SystemExit` on all ranks if any of them has had the signal."""
        if not self.team.agree(lambda: is_agreed or self.is_signalled, any):
            return
        self.begin_stopping()
        unsaved = "" if saved_step == step else f", but only {saved_step} steps are saved"
        self.reporter.log(f"Stopped on request at step {step}{unsaved}")
        self.reporter.send(Stopped(step))
        self._has_stopped = True
        raise SystemExit(STOPPED_EXIT_CODE)

    def _say_stopping(self) -> None:
        if self._said_stopping.acquire(blocking=False):
            self.reporter.send(Stopping(self.is_signalled))

    def _on_signal(self) -> None:
        if self._signal and not self._is_closed:
            self._say_stopping()
        if agreement := self._agreement:
            agreement.ask(stop=True)

    def _on_settings(self, told: SaveSettings) -> None:
        self.settings = self.settings.updated(told)
        self._requests, self._fault_seconds = told.requests, told.fault_seconds
        if agreement := self._agreement:
            agreement.ask(requests=told.requests)

    def _on_store_lost(self, error: Exception) -> None:
        if self.is_looping:
            cause = str(error).partition("\n")[0]
            self.reporter.warn("StoreLost", f"Ranks can no longer agree on a step to save or stop at: {cause}")


def _rank_from_launcher() -> int:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0
