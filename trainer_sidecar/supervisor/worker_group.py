"""A named pipe that a rank's Python makes its wake-up file, and so writes the number of each signal it handles.

Without it, a script that is signalled, saves and exits 0 would look finished.

This pod's part in one attempt: its processes, and what became of them.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from trainer_sidecar.cgroup import oom_kills
from trainer_sidecar.protocol import constants, pod, rank
from trainer_sidecar.protocol.timings import Scores
from trainer_sidecar.supervisor import output, stop_targets
from trainer_sidecar.supervisor.attempt import listen_on
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.monitor.heartbeat import HeartbeatMonitor
from trainer_sidecar.supervisor.monitor.profiling import ProfilingMonitor
from trainer_sidecar.supervisor.monitor.progress import ProgressTracker
from trainer_sidecar.supervisor.monitor.timings import format_scores
from trainer_sidecar.supervisor.output import Lines, Tee, log
from trainer_sidecar.supervisor.processes import descendants, scan, send_signal


class SignalPipe:
    def __init__(self, path: Path, on_signal: Callable[[int], None]) -> None:
        self.path = path
        self._on_signal = on_signal
        path.unlink(missing_ok=True)
        os.mkfifo(path)
        self._fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        asyncio.get_running_loop().add_reader(self._fd, self.drain)

    def drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            for number in os.read(self._fd, 4096):
                self._on_signal(number)

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._fd)
        os.close(self._fd)
        self.path.unlink(missing_ok=True)


_MAX_FAILURES = 8  # with their log tails, they must fit a message
_LAST_WRITE_SECONDS = 5.0  # a process that outlasts SIGKILL by so long is stuck in a driver, and writes no more
_PORT_IN_USE = pod.RelaunchRequest(
    pod.RelaunchMode.OWN_STORE, "The script found a port in use, so MASTER_PORT is left to it."
)
_REST_SECONDS = 1.0
_REST_STEPS = 50  # a socket holds some 250 messages


@dataclass
class RankProcess:
    rank: int
    stderr: Tee
    signals: SignalPipe
    pid: int | None = None  # a fork is answered a moment later
    signalled: bool = False
    nproc: int = 1  # the ranks that it is to start, if it runs once per pod
    env: dict[str, str] = field(default_factory=dict)  # tells its start-up hook where to report


class WorkerGroup:
    def __init__(
        self,
        orders: pod.DesiredPodState,
        listener: socket.socket | None,
        runtime: Path,
        on_change: Callable[[], None],
        has_spec: bool = True,
    ) -> None:
        assert orders.attempt
        self.number = orders.attempt.number
        self.stage = orders.stages_done + 1
        self.started_at: float | None = None
        self.aborted_at: float | None = None
        self._store_port = orders.attempt.master_port
        self._listener = listener
        self._stop_signal = signal.Signals[orders.stop_signal]
        self._runtime = runtime
        self._on_change = on_change
        self._ranks: set[int] = set()
        self.has_launcher = False  # a command that launches the ranks of all pods is running here
        self.may_yield_port = False  # the store is on MASTER_PORT, which the script would have to itself without rtj
        self._is_abandoned = False
        self._alive: list[RankProcess] = []
        self._callbacks: dict[Channel, rank.Hello] = {}
        self._in_training: dict[int, int] = {}  # the rank of each pid that has entered `Training` and not left it well
        self._store_pid: int | None = None
        self._bystanders: set[tuple[int, int]] = set()
        self._stopped_ranks: set[int] = set()
        self._stop_ordered = self._stopping = False
        self._signalled_rank: int | None = None
        self._failures: list[pod.RankFailure] = []
        self._fatal: pod.Diagnostic | None = None
        self._false_start: pod.RelaunchRequest | None = None
        self._progress = ProgressTracker()
        self._monitor: HeartbeatMonitor | None = None
        self._earlier_oom_kills: int | None = None
        self._scores: Scores | None = None
        self.report_seconds, self._hang_seconds = orders.report_seconds, orders.hang_seconds
        self._save_request = orders.checkpointing.request
        saving = orders.checkpointing
        self._save_settings = rank.SaveSettings(saving.interval_seconds, saving.keep, has_spec=has_spec)
        self.profiles = ProfilingMonitor(runtime / "profiles" / str(self.number), orders.profiling)

    @property
    def alive(self) -> int:
        """A launcher keeps its run from being finished, but not from being stopped."""
        return len(self._alive) or int(self._is_abandoned or (self.has_launcher and not self._stopping))

    @property
    def is_stopping(self) -> bool:
        return self._stopping

    @property
    def is_in_training(self) -> bool:
        return bool(self._in_training)

    @property
    def may_write(self) -> bool:
        """What a failed or stopped rank has left may still be saving, until it is killed."""
        if self.aborted_at is not None and time.monotonic() > self.aborted_at + _LAST_WRITE_SECONDS:
            return False
        return self.started_at is not None and bool(self.alive or self._failures or self._stopping)

    @property
    def exit_code(self) -> int | None:
        return self._failures[0].exit_code if self._failures else None

    @property
    def seconds_to_report(self) -> float:
        return self._monitor.seconds_to_next_sample if self._monitor else math.inf

    def report(self) -> pod.AttemptReport:
        self.catch_up()
        monitor = self._monitor
        heartbeat = (
            monitor.heartbeat(self.aborted_at is None, self.report_seconds, self._hang_seconds) if monitor else None
        )
        return pod.AttemptReport(
            attempt=self.number,
            started_at=self.started_at,
            ranks=len(self._ranks),
            alive=self.alive,
            stopping=self._stopping,
            signalled_rank=self._signalled_rank,
            failures=tuple(self._failures),
            fatal=self._fatal,
            progress=self._progress.report(),
            heartbeat=heartbeat,
            timings=monitor.timings if monitor else None,
            traces=self.profiles.traces(),
            relaunch=self._false_start,
        )

    # Starting.

    def take_listener(self) -> socket.socket:
        listener, self._listener = self._listener, None
        return listener or listen_on(self._store_port)

    def free_store_port(self) -> None:
        if self._listener:
            self.take_listener().close()

    def begin(self) -> None:
        self.started_at = time.time()
        self._earlier_oom_kills = oom_kills()
        self._bystanders = {process.identity for process in descendants(scan(), os.getpid())}

    def add(self, rank_number: int, stderr: int, lines: Lines | None = None) -> RankProcess:
        pipe = SignalPipe(self._runtime / f"signals-{rank_number}", lambda number: self._saw(rank_number, number))
        self._ranks.add(rank_number)
        process = RankProcess(rank_number, Tee(stderr, lines), pipe)
        if self._monitor is None or not self._alive:  # a command may call mpirun more than once
            self._monitor = HeartbeatMonitor(self._runtime / "pulse" / str(time.monotonic_ns()))
        heartbeat = self._monitor.add(process)
        process.env = {
            constants.SIGNAL_PIPE_ENV: str(pipe.path),
            constants.RANK_FILE_ENV: heartbeat,
            **self.profiles.env,
        }
        self._alive.append(process)
        return process

    def hosts_store(self, pid: int | None) -> None:
        self._store_pid = pid
        if pid and self.aborted_at is not None:
            self.close()

    def disown(self, process: RankProcess) -> None:
        """The command turned out to be a launcher: it outlives the attempt, whose real ranks are yet to start."""
        self._alive.remove(process)
        process.signals.close()
        self.started_at, self._ranks, self._monitor = None, set(), None

    def follow_own_restarts(self) -> None:
        """For a command that restarts its ranks itself, as torchrun does where rtj has not taken it over."""
        if self._monitor and self._monitor.reset_if_ranks_restarted():
            self.started_at = time.time()

    def forget_ended_callbacks(self) -> None:
        if self._callbacks and all(channel.closed for channel in self._callbacks):
            self._callbacks, self._in_training, self._progress = {}, {}, ProgressTracker()
            self._stopped_ranks, self._signalled_rank = set(), None

    # Listening.

    def greet(self, channel: Channel, hello: rank.Hello) -> None:
        self._callbacks[channel] = hello
        self._in_training[hello.pid] = hello.rank
        channel.send(self._save_settings)

    def hear(self, channel: Channel, message: object) -> None:
        if (hello := self._callbacks.get(channel)) is None:
            return
        urgent, now = True, time.time()
        if isinstance(message, rank.Stepped) and message.sent_at:
            now = min(now, message.sent_at)
            channel.rest(min(_REST_SECONDS, _REST_STEPS * message.seconds))
        if isinstance(message, rank.Stopping):
            self._note_stop(hello.rank if message.signalled else None)
        elif isinstance(message, rank.Fatal):
            self.fail_job(message.reason, message.message)
        elif isinstance(message, rank.ProgressMessage):
            urgent = self._progress.record(message, now, channel)
        if isinstance(message, rank.SessionEnded | rank.Stopped):
            self._in_training.pop(hello.pid, None)
        if isinstance(message, rank.Stopped):
            self._stopped_ranks.add(hello.rank)
            self._note_stop(None)
        if urgent:
            self._on_change()

    def catch_up(self) -> None:
        """Hear what the ranks have said while their channels rested."""
        for channel in list(self._callbacks):
            channel.drain()

    def exited(self, process: RankProcess, code: int) -> None:
        now = time.time()
        process.signals.drain()
        self.catch_up()
        self._saw(process.rank, code - 128)
        self._alive.remove(process)
        process.signals.close()
        self._in_training.pop(process.pid or 0, None)
        if code == 0 and process.rank in self._in_training.values():
            code = 1  # a wrapper, such as `| tee`, hid the failure of the rank below it
        failed = bool(code) and self.aborted_at is None and process.rank not in self._stopped_ranks
        if self._monitor and self.aborted_at is None:
            self._monitor.record_exit(process, failed)
        if failed:
            tail = process.stderr.tail()
            number, code = output.failed_rank_and_code(process.rank, code, tail, process.nproc)
            log(f"rank {number} exited with code {code}")
            self.note_failure(pod.RankFailure(number, code, now, tail, self._ran_out(code)))
            if self.may_yield_port and "address already in use" in tail[-500:].lower():
                self.start_over(_PORT_IN_USE)
        self._on_change()

    def note_failure(self, failure: pod.RankFailure) -> None:
        if len(self._failures) < _MAX_FAILURES:
            self._failures.append(failure)

    def _ran_out(self, code: int) -> bool:
        earlier = self._earlier_oom_kills
        return code == 128 + signal.SIGKILL and earlier is not None and (oom_kills() or 0) > earlier

    def _saw(self, rank_number: int, signal_number: int) -> None:
        # A rank that goes down after a failure may well signal itself.
        if signal_number in (self._stop_signal, signal.SIGTERM) and not self._failures:
            self._note_stop(rank_number)
            self._on_change()

    def _note_stop(self, signalled_rank: int | None) -> None:
        self._stopping = True
        if self._signalled_rank is None and not self._stop_ordered:
            self._signalled_rank = signalled_rank

    # Steering.

    def follow(self, orders: pod.DesiredPodState) -> None:
        self.report_seconds, self._hang_seconds = orders.report_seconds, orders.hang_seconds
        self.profiles.set_request(orders.profiling)
        self._publish(orders.scores)
        checkpointing = orders.checkpointing
        requests = self._save_settings.requests + (checkpointing.request not in ("", self._save_request))
        self._save_request = checkpointing.request
        settings = replace(
            self._save_settings,
            interval_seconds=checkpointing.interval_seconds,
            keep=checkpointing.keep,
            requests=requests,
            fault_seconds=checkpointing.fault_seconds,
            deadline=checkpointing.deadline,
        )
        if settings != self._save_settings:
            self._save_settings = settings
            for channel in self._callbacks:
                channel.send(settings)

    def _publish(self, scores: Scores | None) -> None:
        if scores and scores != self._scores and scores.attempt == self.number:
            self._scores = scores
            for line in format_scores(scores):
                log(line)
            for channel in self._callbacks:
                channel.send(scores)

    def fail_job(self, reason: str, message: str) -> None:
        self._fatal = pod.Diagnostic(reason, message[:2000])

    def start_over(self, relaunch: pod.RelaunchRequest) -> bool:
        """Ask for another attempt, and say whether there is time for that: no step may be lost."""
        report = self.report()
        if self.aborted_at is not None or report.last_mark or (report.heartbeat and report.heartbeat.steps):
            return False
        self._false_start = self._false_start or replace(relaunch, reason=relaunch.reason[:2000])
        self._on_change()
        return True

    def stop(self) -> list[int]:
        """Signal each rank's main process, once, and return them. A loader's workers must live to see the save."""
        if not (self._alive or self.has_launcher):
            return []
        self.catch_up()
        asked = []
        self._stop_ordered = self._stopping = True
        # A rank that is saving, or past its `Training` block and on its way out, is left in peace.
        settled = {*self._stopped_ranks, self._signalled_rank}
        for process in self._alive:
            if process.pid and not process.signalled and process.rank not in settled:
                process.signalled = True
                log(f"asking rank {process.rank} to stop, with {self._stop_signal.name}")
                asked += stop_targets.find(
                    process.pid, self._in_training, process.env[constants.RANK_FILE_ENV], self._stop_signal
                )
        for pid in asked:
            send_signal(pid, self._stop_signal)
        return asked

    def abort(self, fork_server_pid: int | None) -> bool:
        """Kill all that the run started, and say whether it is gone.

        A dead rank's descendants fall to the supervisor. So do the daemons of the user's preamble, but they are older.
        """
        self.close()
        if self.started_at is None:
            return True
        for process in self._alive:
            if process.pid:
                send_signal(process.pid, signal.SIGKILL)
        processes = scan()
        older = {process.pid for process in processes if process.identity in self._bystanders}
        older.add(fork_server_pid or 0)  # it may have been replaced during the run
        leftovers = list(descendants(processes, os.getpid(), older))
        for leftover in leftovers:
            send_signal(leftover.pid, signal.SIGKILL)
        return not self._alive and not leftovers

    def abandon(self) -> None:
        """Kill the ranks of a pod that has failed. The run still counts as alive, or it would pass for finished."""
        if not self._is_abandoned:
            self._is_abandoned = True
            self.abort(None)

    def close(self) -> None:
        if self._store_pid:
            send_signal(self._store_pid, signal.SIGKILL)
            self._store_pid = None
        if self.aborted_at is None:
            self.aborted_at = time.monotonic()
            self.free_store_port()
            self.catch_up()
            for channel in list(self._callbacks):
                channel.close()
