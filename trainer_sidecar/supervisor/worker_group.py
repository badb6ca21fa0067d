"""The pod's rank processes: their pipes and connections to the supervisor, and signalling and killing them.

The supervisor has one `WorkerGroup` for its whole life. The group knows nothing of attempts. It passes what its workers
do to a `WorkerListener`, which is the current `Attempt`, and leaves it to that to say what an exit or a signal means.
So a worker could be handed from one attempt to the next, although the supervisor kills them all in between.

A *worker* is a process that the supervisor has started. Usually it is a rank. It may also be a shell around a rank, or
a command that starts the pod's ranks itself. A *session* is a `Training` block or a framework's callback, in a worker
or below it. Each session has a connection of its own to the supervisor.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.supervisor import processes, stop_targets
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.output import TaggedWriter, Tee, log


@dataclass
class Worker:
    rank: int  # the node rank, for a command that runs once per pod
    stderr: Tee
    signals: SignalPipe
    env: dict[str, str] = field(default_factory=dict)  # the variables that tell its start-up hook where to report
    pid: int | None = None  # None until the fork server has answered
    nproc: int = 1  # the number of ranks that it starts, for a command that runs once per pod
    was_asked_to_stop: bool = False


class WorkerListener(Protocol):
    def on_signal(self, rank_number: int, signal_number: int) -> None: ...

    def on_message(self, channel: Channel, hello: rank.Hello, message: object) -> None: ...

    def on_exit(self, worker: Worker, code: int) -> None: ...


class WorkerGroup:
    def __init__(self, runtime: Path) -> None:
        self.listener: WorkerListener | None = None
        self.alive: list[Worker] = []
        self._runtime = runtime
        self._sessions: dict[Channel, rank.Hello] = {}
        self._training_ranks: dict[int, int] = {}  # by pid, from a session's start until it ends without an error
        self._bystanders: set[tuple[int, int]] = set()

    # Processes.

    def record_bystanders(self) -> None:
        """Remember the processes that are running before any worker starts, so that `kill` spares them."""
        self._bystanders = {process.identity for process in processes.own_descendants()}

    def add(self, rank_number: int, stderr: int, writer: TaggedWriter | None = None) -> Worker:
        """Make the pipes for a worker. The caller starts its process, sets its `pid` and later calls `on_exit`."""
        pipe = SignalPipe(self._runtime / f"signals-{rank_number}", lambda number: self._on_signal(rank_number, number))
        worker = Worker(rank_number, Tee(stderr, writer), pipe, {constants.SIGNAL_PIPE_ENV: str(pipe.path)})
        self.alive.append(worker)
        return worker

    def remove(self, worker: Worker) -> None:
        """Stop tracking `worker`, without touching its process."""
        self.alive.remove(worker)
        worker.signals.close()

    def on_exit(self, worker: Worker, code: int) -> None:
        """Tell the listener of an exit, after the signals and messages that came before it."""
        worker.signals.drain()
        self.drain_sessions()
        if code > 128:
            self._on_signal(worker.rank, code - 128)
        self.remove(worker)
        self._training_ranks.pop(worker.pid or 0, None)
        if code == 0 and worker.rank in self._training_ranks.values():
            code = 1  # a wrapper, such as `| tee`, hid the failure of the rank below it
        if self.listener:
            self.listener.on_exit(worker, code)

    def send_stop_signal(self, stop_signal: signal.Signals, skip_ranks: Collection[int | None]) -> list[int]:
        """Signal the training processes of each worker that has not been asked yet, and return their pids."""
        pids = []
        for worker in self.alive:
            if worker.pid and not worker.was_asked_to_stop and worker.rank not in skip_ranks:
                worker.was_asked_to_stop = True
                log(f"asking rank {worker.rank} to stop, with {stop_signal.name}")
                rank_file_prefix = worker.env[constants.TELEMETRY_FILE_ENV]
                pids += stop_targets.find(worker.pid, self._training_ranks, rank_file_prefix, stop_signal)
        for pid in pids:
            processes.send_signal(pid, stop_signal)
        return pids

    def kill(self, fork_server_pid: int | None) -> bool:
        """Send SIGKILL to the workers and to all that they started. Return whether they were all gone already.

        A dead worker's descendants become the supervisor's children, and so do the daemons that the user's command
        started before it called torchrun. Those are told apart by `record_bystanders`. The fork server is spared by
        its pid, since it may have been replaced since then.
        """
        for worker in self.alive:
            if worker.pid:
                processes.send_signal(worker.pid, signal.SIGKILL)
        running = processes.scan()
        spared = {process.pid for process in running if process.identity in self._bystanders} | {fork_server_pid or 0}
        leftovers = list(processes.descendants(running, os.getpid(), skip=spared))
        for leftover in leftovers:
            processes.send_signal(leftover.pid, signal.SIGKILL)
        return not self.alive and not leftovers

    def _on_signal(self, rank_number: int, signal_number: int) -> None:
        if self.listener:
            self.listener.on_signal(rank_number, signal_number)

    # Sessions.

    @property
    def is_training(self) -> bool:
        return bool(self._training_ranks)

    @property
    def has_only_closed_sessions(self) -> bool:
        return bool(self._sessions) and all(channel.closed for channel in self._sessions)

    def add_session(self, channel: Channel, hello: rank.Hello) -> None:
        self._sessions[channel] = hello
        self._training_ranks[hello.pid] = hello.rank

    def on_message(self, channel: Channel, message: object) -> None:
        if (hello := self._sessions.get(channel)) is None:
            return
        if isinstance(message, rank.SessionEnded | rank.Stopped):
            self._training_ranks.pop(hello.pid, None)
        if self.listener:
            self.listener.on_message(channel, hello, message)

    def broadcast(self, message: object) -> None:
        for channel in self._sessions:
            channel.send(message)

    def drain_sessions(self) -> None:
        """Handle the messages that have arrived. The event loop does not order them with exits or new connections."""
        for channel in list(self._sessions):
            channel.drain()

    def close_sessions(self) -> None:
        self.drain_sessions()
        for channel in list(self._sessions):
            channel.close()
        self._sessions, self._training_ranks = {}, {}


class SignalPipe:
    """A named pipe that a rank passes to `signal.set_wakeup_fd`, so that Python writes each handled signal to it.

    Without it, a script that is signalled, saves and exits with 0 would look as if it had finished.
    """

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
