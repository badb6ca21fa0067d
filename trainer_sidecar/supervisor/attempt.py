"""This pod's part in one attempt: its number, store and environment, what its workers did, and its report.

An `Attempt` goes through three states, and never back once it has ended:

    created   the operator has named it; the preflight checks or the command may not be ready yet
    started   a launcher has called `start`, and adds workers
    ended     the supervisor has called `end`; exits from now on are no failures

The processes belong to the `WorkerGroup`, which outlives the attempt. The attempt is the group's listener, and decides
which exits are failures and which signals are requests to stop.
"""

from __future__ import annotations

import math
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainer_sidecar.cgroup import oom_kills
from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.protocol.pod import (
    AttemptReport,
    CheckpointConfig,
    DesiredPodState,
    Diagnostic,
    RankFailure,
    RelaunchMode,
    RelaunchRequest,
)
from trainer_sidecar.protocol.timings import Scores
from trainer_sidecar.supervisor import environment
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.monitor.heartbeat import HeartbeatMonitor
from trainer_sidecar.supervisor.monitor.profiling import ProfilingMonitor
from trainer_sidecar.supervisor.monitor.progress import ProgressTracker
from trainer_sidecar.supervisor.monitor.timings import format_scores
from trainer_sidecar.supervisor.output import TaggedWriter, failed_rank_and_code, log
from trainer_sidecar.supervisor.store import AttemptStore
from trainer_sidecar.supervisor.worker_group import Worker, WorkerGroup

_MAX_FAILURES = 8  # with their log tails, they must fit in one message
_MAX_REASON_CHARACTERS = 2000
_LAST_WRITE_SECONDS = 5.0  # a process that survives SIGKILL for this long is stuck in a driver, and writes no more
_PORT_IN_USE = RelaunchRequest(RelaunchMode.OWN_STORE, "The script found a port in use, so MASTER_PORT is left to it.")


class Attempt:
    def __init__(
        self,
        desired: DesiredPodState,
        workers: WorkerGroup,
        store_listener: socket.socket | None,
        runtime: Path,
        on_change: Callable[[], None],
        has_spec: bool = True,
    ) -> None:
        """Become the listener of `workers`. `has_spec` is false in an injected pod, which belongs to no job of rtj."""
        assert desired.attempt
        self.number = desired.attempt.number
        self.stage = desired.stages_done + 1
        self.desired = desired  # the newest that named this attempt
        self.workers = workers
        self.store = AttemptStore(desired.attempt.master_port, store_listener)
        self.env: dict[str, str] = {}  # the variables that all of its workers get, fixed by `start`
        self.started_at: float | None = None  # a Unix time
        self.ended_at: float | None = None  # on the monotonic clock
        self.has_mpirun = False  # mpirun, which launches the ranks of all pods, is running in this pod
        self._runtime = runtime
        self._on_change = on_change
        self._stop_signal = signal.Signals[desired.stop_signal]
        self._ranks: set[int] = set()
        self._oom_kills_at_start: int | None = None
        self._may_yield_port = False

        # The outcome.
        self.is_stopping = False
        self.is_abandoned = False  # the pod has failed and killed the workers, which must not pass for having finished
        self._was_told_to_stop = False
        self._signalled_rank: int | None = None  # the first that got a stop signal from outside rtj
        self._stopped_ranks: set[int] = set()
        self._failures: list[RankFailure] = []
        self._fatal: Diagnostic | None = None
        self._relaunch: RelaunchRequest | None = None

        # What is measured in the workers, and what is sent to them.
        self.profiles = ProfilingMonitor(runtime / "profiles" / str(self.number), desired.profiling)
        self._progress = ProgressTracker()
        self._monitor: HeartbeatMonitor | None = None
        self._scores: Scores | None = None
        saving = desired.checkpointing
        self._save_request = saving.request
        self.save_settings = rank.SaveSettings(saving.interval_seconds, saving.keep, has_spec=has_spec)

        workers.listener = self

    # Its state.

    @property
    def has_started(self) -> bool:
        return self.started_at is not None

    @property
    def has_ended(self) -> bool:
        return self.ended_at is not None

    @property
    def alive(self) -> int:
        """The number of live workers. A running mpirun counts as one if there are none, except during a stop."""
        return len(self.workers.alive) or int(self.is_abandoned or (self.has_mpirun and not self.is_stopping))

    @property
    def may_write(self) -> bool:
        """Whether a checkpoint may still be written. Processes that a failed or stopped rank left can do that too."""
        if self.ended_at is not None and time.monotonic() > self.ended_at + _LAST_WRITE_SECONDS:
            return False
        return self.has_started and bool(self.alive or self._failures or self.is_stopping)

    @property
    def first_failure_code(self) -> int | None:
        return self._failures[0].exit_code if self._failures else None

    @property
    def seconds_to_next_sample(self) -> float:
        return self._monitor.seconds_to_next_sample if self._monitor else math.inf

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return (*self.profiles.warnings, *(self._monitor.warnings if self._monitor else ()))

    def report(self) -> AttemptReport:
        """Sample the workers' heartbeats if that is due, and return how the attempt stands."""
        monitor, heartbeat = self._monitor, None
        if monitor:
            heartbeat = monitor.heartbeat(not self.has_ended, self.desired.report_seconds, self.desired.hang_seconds)
        return AttemptReport(
            attempt=self.number,
            started_at=self.started_at,
            ranks=len(self._ranks),
            alive=self.alive,
            stopping=self.is_stopping,
            signalled_rank=self._signalled_rank,
            failures=tuple(self._failures),
            fatal=self._fatal,
            progress=self._progress.report(),
            heartbeat=heartbeat,
            timings=monitor.timings if monitor else None,
            traces=self.profiles.traces(monitor.telemetry_files if monitor else ()),
            relaunch=self._relaunch,
        )

    # Called by the launchers.

    def start(self) -> None:
        """Call this before any process is started for the attempt."""
        self.started_at = time.time()
        self.env = environment.attempt_variables(self.desired)
        self._oom_kills_at_start = oom_kills()
        self.workers.record_bystanders()

    def leave_store_to_script(self) -> None:
        """Let the script's rank 0 host the store. Its port stays reserved, unless that has been in the script's way."""
        if self.desired.own_store:
            self.store.release_port()
        else:
            self.store.reserve_port()
            self.yield_port_on_conflict()

    def yield_port_on_conflict(self) -> None:
        """Without rtj this script would have MASTER_PORT to itself. If it can't bind it, relaunch with it free."""
        self._may_yield_port = self.desired.node_rank == 0 and not self.desired.own_store

    def add_worker(self, rank_number: int, stderr: int, writer: TaggedWriter | None = None) -> Worker:
        """Add a worker to the group, and monitor it. The caller starts its process, with the worker's `env`."""
        if self._monitor is None or not self.workers.alive:  # a command may call mpirun more than once
            self._monitor = HeartbeatMonitor(self._runtime / "heartbeats" / str(time.monotonic_ns()))
        worker = self.workers.add(rank_number, stderr, writer)
        worker.env |= {constants.TELEMETRY_FILE_ENV: self._monitor.add(worker), **self.profiles.env}
        self._ranks.add(rank_number)
        return worker

    def undo_start(self, command: Worker) -> None:
        """`command` has called torchrun, so it is no worker after all, and the real ranks are yet to start."""
        self.workers.remove(command)
        self.started_at, self._ranks, self._monitor = None, set(), None
        self._may_yield_port = False

    def record_failure(self, failure: RankFailure) -> None:
        if len(self._failures) < _MAX_FAILURES:
            self._failures.append(failure)

    def fail_job(self, reason: str, message: str) -> None:
        """Report an error that no restart can mend, on which the operator fails the job."""
        self._fatal = Diagnostic(reason, message[:_MAX_REASON_CHARACTERS])

    def request_relaunch(self, request: RelaunchRequest) -> bool:
        """Ask the operator for a new attempt that starts in another way. Return False if that would lose a step."""
        report = self.report()
        if self.has_ended or report.last_mark or (report.heartbeat and report.heartbeat.steps):
            return False
        self._relaunch = self._relaunch or replace(request, reason=request.reason[:_MAX_REASON_CHARACTERS])
        self._on_change()
        return True

    # Called by the supervisor.

    def apply(self, desired: DesiredPodState) -> None:
        """Pass the settings that can change during an attempt on to its monitors and sessions."""
        self.desired = desired
        self.profiles.set_request(desired.profiling)
        self._publish_scores(desired.scores)
        self._send_save_settings(desired.checkpointing)

    def request_stop(self) -> list[int]:
        """Ask the ranks to save and exit. Return the pids that this call has signalled; each is signalled only once."""
        if not (self.workers.alive or self.has_mpirun):
            return []
        self.workers.drain_sessions()  # a rank may have just said that it is stopping
        self._was_told_to_stop = self.is_stopping = True
        # A second signal could end a rank that is saving, or that has saved and is on its way out.
        return self.workers.send_stop_signal(self._stop_signal, {*self._stopped_ranks, self._signalled_rank})

    def end(self) -> None:
        """Close the store. What becomes of the workers is up to the caller."""
        self.store.close()
        if self.ended_at is None:
            self.ended_at = time.monotonic()

    def reset_if_ranks_restarted(self) -> None:
        """For an injected pod, whose torchrun restarts ranks itself: count time and steps from their new start."""
        if self._monitor and self._monitor.reset_if_ranks_restarted():
            self.started_at = time.time()

    def reset_progress(self) -> None:
        """For an injected pod: forget what the sessions of earlier ranks have reported."""
        self._progress = ProgressTracker()
        self._stopped_ranks, self._signalled_rank = set(), None

    def _publish_scores(self, scores: Scores | None) -> None:
        if scores and scores != self._scores and scores.attempt == self.number:
            self._scores = scores
            for line in format_scores(scores):
                log(line)
            self.workers.broadcast(scores)

    def _send_save_settings(self, config: CheckpointConfig) -> None:
        is_new_request = config.request not in ("", self._save_request)
        self._save_request = config.request
        settings = replace(
            self.save_settings,
            interval_seconds=config.interval_seconds,
            keep=config.keep,
            requests=self.save_settings.requests + is_new_request,
            fault_seconds=config.fault_seconds,
            deadline=config.deadline,
        )
        if settings != self.save_settings:
            self.save_settings = settings
            self.workers.broadcast(settings)

    # Called by the worker group.

    def on_signal(self, rank_number: int, signal_number: int) -> None:
        # After a failure a signal is no request to stop, since a rank that is going down may signal itself.
        if signal_number in (self._stop_signal, signal.SIGTERM) and not self._failures:
            self._record_stop(rank_number)
            self._on_change()

    def on_message(self, channel: Channel, hello: rank.Hello, message: object) -> None:
        is_urgent = True
        if isinstance(message, rank.Stopping):
            self._record_stop(hello.rank if message.signalled else None)
        elif isinstance(message, rank.Fatal):
            self.fail_job(message.reason, message.message)
        elif isinstance(message, rank.ProgressMessage):
            is_urgent = self._progress.record(message, time.time(), channel)
        if isinstance(message, rank.Stopped):
            self._stopped_ranks.add(hello.rank)
            self._record_stop(None)
        if is_urgent:
            self._on_change()

    def on_exit(self, worker: Worker, code: int) -> None:
        exited_at = time.time()
        if not self.has_ended:
            has_failed = code != 0 and worker.rank not in self._stopped_ranks
            if self._monitor:
                self._monitor.record_exit(worker, has_failed)
            if has_failed:
                self._record_failed_exit(worker, code, exited_at)
        self._on_change()

    def _record_stop(self, signalled_rank: int | None) -> None:
        self.is_stopping = True
        if self._signalled_rank is None and not self._was_told_to_stop:
            self._signalled_rank = signalled_rank

    def _record_failed_exit(self, worker: Worker, code: int, exited_at: float) -> None:
        tail = worker.stderr.tail()
        rank_number, code = failed_rank_and_code(worker.rank, code, tail, worker.nproc)
        log(f"rank {rank_number} exited with code {code}")
        self.record_failure(RankFailure(rank_number, code, exited_at, tail, self._was_oom_killed(code)))
        if self._may_yield_port and "address already in use" in tail[-500:].lower():
            self.request_relaunch(_PORT_IN_USE)

    def _was_oom_killed(self, code: int) -> bool:
        before = self._oom_kills_at_start
        return code == 128 + signal.SIGKILL and before is not None and (oom_kills() or 0) > before
