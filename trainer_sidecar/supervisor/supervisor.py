"""Brings the pod's processes into line with the newest orders, and reports how they stand.

Every event (orders, an exit, a signal, a timer) only notes what happened and asks for one more pass of `_reconcile`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.protocol.pod import (
    TERMINATED_EXIT_CODE,
    DesiredPodState,
    Diagnostic,
    HealthVerdict,
    PodReport,
    RelaunchRequest,
    StepMark,
)
from trainer_sidecar.supervisor import messages, processes
from trainer_sidecar.supervisor.attempt import StorePort
from trainer_sidecar.supervisor.base import SidecarClient
from trainer_sidecar.supervisor.channel import Channel, listen
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.launchers.launcher import choose_launcher
from trainer_sidecar.supervisor.output import Tee, log
from trainer_sidecar.supervisor.preflight.gate import PreflightChecks, PreflightGate
from trainer_sidecar.supervisor.preflight.verdicts import ends_by_fault
from trainer_sidecar.supervisor.processes import Children, send_signal
from trainer_sidecar.supervisor.snapshots import SnapshotManager
from trainer_sidecar.supervisor.spawner import SupervisorContext
from trainer_sidecar.supervisor.worker_group import WorkerGroup

_REPORT_SECONDS = 1.0
_OPERATOR_ANSWER_SECONDS = 0.5  # after SIGTERM, how long the operator has to ask that training go on
_KILL_SECONDS = 60.0  # a rank that outlasts SIGKILL so long is stuck in a driver, and its pod is of no more use
_TERMINATION_LOG = "/dev/termination-log"


class Supervisor:
    def __init__(self, command: Sequence[str], env: Mapping[str, str], layout: VolumeLayout) -> None:
        self._loop = asyncio.get_running_loop()
        self._layout = layout
        self._exit_code: asyncio.Future[int] = self._loop.create_future()
        self._next_pass: asyncio.TimerHandle | None = None
        self._orders: DesiredPodState | None = None
        self._snapshots = SnapshotManager(self._warn, constants.SNAPSHOTS_MOUNT)
        self._run: WorkerGroup | None = None
        self._run_cleared = self._run_faulted = False
        self._earlier: StepMark | None = None
        self._terminated_at: float | None = None
        self._warnings: deque[Diagnostic] = deque(maxlen=10)
        self._store_port = StorePort()
        self._loop.add_signal_handler(signal.SIGTERM, self._on_termination)
        listen(layout.supervisor_socket, self._on_connection)
        warm_start = env.get(constants.WARM_START_ENV) != "false"
        context = SupervisorContext(layout, Children(), warm_start, self._reconcile_in, self._warn)
        self._choose_launcher = partial(choose_launcher, context, command, env)
        self._launcher, self._is_per_pod = self._choose_launcher(), False
        self._gate = PreflightGate(PreflightChecks(context.children, env, layout), self._reconcile_in)
        self._uplink = SidecarClient(layout.sidecar_socket, self._on_orders)

    async def run_to_end(self) -> int:
        self._reconcile_in()
        try:
            return await self._exit_code
        finally:
            self._loop.remove_signal_handler(signal.SIGCHLD)  # or a fork server would be replaced
            for process in list(processes.descendants(processes.scan(), os.getpid())):
                send_signal(process.pid, signal.SIGKILL)
            self._snapshots.close()
            Tee.flush_all()

    # Events.

    def _on_orders(self, orders: DesiredPodState) -> None:
        self._orders = self._snapshots.apply_desired_state(orders)
        self._loop.add_signal_handler(signal.Signals[orders.stop_signal], self._on_termination)
        self._reconcile_in()

    def _on_termination(self) -> None:
        if self._terminated_at is None:
            log("the pod was told to end")
            self._terminated_at = time.monotonic()
            self._reconcile_in()

    def _on_connection(self, connection: socket.socket) -> None:
        if self._run:
            self._run.catch_up()
        expected = (*rank.FROM_RANK, messages.Handoff, messages.Cold, RelaunchRequest)
        Channel(connection, expected, self._on_message, lambda channel: self._reconcile_in()).drain()

    def _on_message(self, channel: Channel, message: Any) -> None:
        if isinstance(message, messages.Handoff):
            self._launcher.hand_off(channel, message)
            self._reconcile_in()
        elif isinstance(message, messages.Cold):
            if self._launcher.program:
                self._launcher.program.go_cold(message.reason)
        elif isinstance(message, RelaunchRequest):
            if not (self._run and self._run.start_over(message)):
                channel.send(messages.Release())
        elif isinstance(message, rank.RankWarning):
            self._warn(message.reason, message.message)
        elif not isinstance(message, rank.Hello):
            if isinstance(message, rank.Resumed) and message.folder:
                self._snapshots.add_checkpoint_folder(message.folder)
            if self._run:
                self._run.hear(channel, message)
        elif self._run and self._run.number == message.attempt and self._run.aborted_at is None:
            self._run.greet(channel, message)
        else:
            channel.close()

    def _warn(self, reason: str, message: str) -> None:
        log(message)
        self._warnings.append(Diagnostic(reason, message[:1000]))
        self._reconcile_in()

    # The pass.

    def _reconcile_in(self, seconds: float = 0.0) -> None:
        due = self._loop.time() + seconds
        if self._next_pass is None or due < self._next_pass.when():
            if self._next_pass:
                self._next_pass.cancel()
            self._next_pass = self._loop.call_at(due, self._reconcile)

    def _reconcile(self) -> None:
        self._next_pass = None
        if self._exit_code.done():
            return
        try:
            self._snapshots.observe_attempt(self._run.report() if self._run else None, self._orders)
            if self._orders and self._clear_old_run(self._orders):
                self._follow(self._orders)
            ending = self._ending()
            is_written = self._write_snapshots_if_due(is_ending=ending is not None)
            self._uplink.report(self._report())
            if ending and is_written:
                self._exit(*ending)
        except Exception as error:  # a supervisor that limps on would leave the job hanging
            self._exit_code.set_exception(error)
        self._reconcile_in(min(_REPORT_SECONDS, self._run.seconds_to_report) if self._run else _REPORT_SECONDS)

    def _clear_old_run(self, orders: DesiredPodState) -> bool:
        """Say whether nothing of an earlier attempt is left."""
        run = self._run
        if run is None or self._run_cleared:
            return True
        if run.aborted_at is None and orders.attempt and orders.attempt.number == run.number:
            return True
        if run.aborted_at is None:
            self._run_faulted = orders.stages_done < run.stage and ends_by_fault(run.report(), orders.stop_signal)
        if orders.stages_done >= run.stage and not run.alive:
            run.close()  # training finished: what it left running is for the rest of the command
        elif not run.abort(self._launcher.program.fork_server_pid if self._launcher.program else None):
            waited = time.monotonic() - (run.aborted_at or 0)
            if waited > _KILL_SECONDS:
                self._exit(1, f"a process of attempt {run.number} can't be killed")
            self._reconcile_in(max(0.005, waited / 10))
            return False
        self._run_cleared = True
        if self._run_faulted:  # only now: the sweep above would kill a check, and the old ranks held the GPUs
            self._gate.doubt()
        return True

    def _follow(self, orders: DesiredPodState) -> None:
        if orders.per_pod and not self._is_per_pod:
            if self._launcher.program:
                self._launcher.program.close()
            self._launcher, self._is_per_pod = self._choose_launcher(per_pod=True), True
        self._launcher.follow(orders)
        if not orders.leave and self._terminated_at is None:
            self._gate.follow(orders.preflight, alone=self._launcher.ready_stage is not None)
        if (attempt := orders.attempt) is None:
            if unused := self._store_port.take(orders.last_store_port):
                unused.close()
            return
        if self._run is None or self._run.number < attempt.number:
            if self._run:
                self._earlier = self._run.report().last_mark or self._earlier
            self._snapshots.begin_attempt()
            listener = self._store_port.take(attempt.master_port) if orders.node_rank == 0 else None
            self._run, self._run_cleared = (
                WorkerGroup(orders, listener, self._layout.runtime, self._reconcile_in),
                False,
            )
        run = self._run
        if run.aborted_at is not None:
            return
        run.follow(orders)
        if attempt.stop or self._hold_is_over(orders):
            run.stop()
        elif self._gate.health.verdict is HealthVerdict.MISCONFIGURED:
            run.fail_job("InvalidPreflightCommand", self._gate.health.message)
        elif (
            run.started_at is None
            and self._terminated_at is None
            and self._gate.is_open
            and not attempt.waits_for_old_ranks
        ):
            self._launcher.start(run, orders)

    def _hold_is_over(self, orders: DesiredPodState) -> bool:
        if self._terminated_at is None:
            return False
        left = self._terminated_at + max(orders.hold_seconds, _OPERATOR_ANSWER_SECONDS) - time.monotonic()
        if left > 0:
            self._reconcile_in(left)
        return left <= 0

    def _report(self) -> PodReport:
        return PodReport(
            ready_stage=self._launcher.ready_stage,
            store_port=self._store_port.number,
            reaches_torchrun=self._launcher.reaches_torchrun,
            done=self._launcher.done,
            leaving=self._terminated_at is not None,
            run=self._run.report() if self._run else None,
            earlier=self._earlier,
            warnings=(*self._warnings, *(self._run.profiles.warnings if self._run else ())),
            health=self._gate.health,
            shell_port=self._launcher.shell_port,
            call=self._launcher.call,
            may_write=self._run is not None and self._run.may_write and not self._run_cleared,
            snapshot=self._snapshots.held,
            written_step=self._snapshots.written_step,
        )

    def _ending(self) -> tuple[int, str] | None:
        """Return the exit code and its message, if the pod's work is over."""
        if self._launcher.failure:
            return self._launcher.failure
        if (self._run and self._run.alive) or (self._launcher.delays_exit and self._terminated_at is not None):
            return None
        if self._terminated_at is not None or (self._orders and self._orders.leave):
            failed_with = self._run.exit_code if self._run and self._terminated_at is None else None
            return 0 if self._launcher.done else failed_with or TERMINATED_EXIT_CODE, ""
        return None

    def _write_snapshots_if_due(self, is_ending: bool) -> bool:
        """Say whether no writing is left to wait for."""
        if (orders := self._orders) is None or not (is_ending or orders.write_snapshot):
            return True
        if self._launcher.failure:
            if orders.nodes > 1:  # a peer has its pieces, and the job's restart waits for its exit
                return True
            if self._run and self._run.alive:  # its ranks would change the pieces
                self._run.abandon()
        return self._snapshots.flush(orders.run_id, self._reconcile_in)

    def _exit(self, code: int, message: str = "") -> None:
        if message:
            log(f"giving up this pod, with exit code {code}")
            with contextlib.suppress(OSError), open(_TERMINATION_LOG, "r+") as file:
                file.write(message[-2000:])
        if not self._exit_code.done():
            self._exit_code.set_result(code)
