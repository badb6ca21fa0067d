"""The supervisor of an injected pod. It runs the command once, at once, and ends with its exit code.

It only watches, and sees to it that SIGTERM reaches the ranks before their launcher. Restarts are the pod's own
controller's.
"""

from __future__ import annotations

import asyncio
import os
import signal
import socket
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainer_sidecar.protocol import constants, rank
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, DesiredAttempt, DesiredPodState, Diagnostic, PodReport
from trainer_sidecar.supervisor import environment, processes
from trainer_sidecar.supervisor.base import SidecarClient
from trainer_sidecar.supervisor.channel import Channel, listen
from trainer_sidecar.supervisor.environment import VolumeLayout
from trainer_sidecar.supervisor.output import log
from trainer_sidecar.supervisor.processes import Children, send_signal
from trainer_sidecar.supervisor.worker_group import WorkerGroup

_REPORT_SECONDS = 1.0
_LOOK_SECONDS = 0.05
_PASSED_ON = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGALRM", "SIGCONT", "SIGPWR")


class InjectedSupervisor:
    def __init__(self, layout: VolumeLayout) -> None:
        self._loop = asyncio.get_running_loop()
        self._layout = layout
        self._children = Children()
        self._warnings: deque[Diagnostic] = deque(maxlen=10)
        self._pid: int | None = None
        self._terminated = self._has_complained = False
        self._asked: list[int] = []  # the ranks that got SIGTERM ahead of the command
        orders = DesiredPodState(run_id="", node_rank=0, nodes=1, attempt=DesiredAttempt(1, "", 0))
        self._run = WorkerGroup(orders, None, layout.runtime, lambda: None, has_spec=False)
        self._run.begin()
        self._process = self._run.add(0, 2)
        self._process.stderr.close_inlet()  # the command keeps the container's own
        listen(layout.supervisor_socket, self._on_connection)
        self._uplink = SidecarClient(layout.sidecar_socket, self._on_orders)

    async def run_to_end(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        self._loop.add_signal_handler(signal.SIGTERM, self._on_termination)
        for number in (signal.Signals[name] for name in _PASSED_ON):
            self._loop.add_signal_handler(number, self._pass_on, number)
        ours = {constants.RANK_FILE_ENV: self._process.env[constants.RANK_FILE_ENV], constants.ATTEMPT_ENV: "1"}
        ended: asyncio.Future[int] = self._loop.create_future()
        env = {**environment.with_shims(env, self._layout), **ours}
        self._pid = self._process.pid = self._children.spawn(command, env, os.getcwd(), ended.set_result)
        while not ended.done():
            self._report()
            await asyncio.wait([ended], timeout=_REPORT_SECONDS)
        self._pid, code = None, ended.result()
        while self._is_saving():
            await asyncio.sleep(_LOOK_SECONDS)
        self._run.close()  # whether the code is a failure is for the pod's controller to say
        self._run.exited(self._process, code)
        self._report()
        # A script that saves and exits 0 has not finished, and without rtj its shell would not have said so.
        return TERMINATED_EXIT_CODE if self._asked and code == 0 else code

    def _on_orders(self, orders: DesiredPodState) -> None:
        self._run.follow(replace(orders, scores=orders.scores and replace(orders.scores, attempt=self._run.number)))

    def _on_connection(self, connection: socket.socket) -> None:
        self._run.catch_up()
        Channel(connection, rank.FROM_RANK, self._on_message, lambda channel: None).drain()

    def _on_message(self, channel: Channel, message: Any) -> None:
        if isinstance(message, rank.Hello):
            self._run.forget_ended_callbacks()
            self._run.greet(channel, message)
        elif isinstance(message, rank.RankWarning):
            self._warnings.append(Diagnostic(message.reason, message.message[:1000]))
        else:
            self._run.hear(channel, message)

    def _on_termination(self) -> None:
        if self._terminated:
            return
        self._terminated = True
        try:
            # torchrun would kill the loaders' workers too, and the ranks after 30 s. A shell would pass on nothing.
            asked = self._run.stop() if self._run.is_in_training or self._run.report().heartbeat else []
        except Exception as error:
            log(f"can't ask the ranks to stop: {error!r}")
            asked = []
        if self._pid not in asked:
            self._asked = asked
            self._terminate_after_the_ranks()
        self._report()

    def _terminate_after_the_ranks(self) -> None:
        if self._is_saving():
            self._loop.call_later(_LOOK_SECONDS, self._terminate_after_the_ranks)
        else:
            self._pass_on(signal.SIGTERM)

    def _is_saving(self) -> bool:
        return bool(self._asked) and any(process.pid in self._asked for process in processes.scan())

    def _pass_on(self, number: int) -> None:
        if self._pid:
            send_signal(self._pid, number)

    def _report(self) -> None:
        try:
            self._run.follow_own_restarts()
            run = self._run.report()
            self._uplink.report(PodReport(leaving=self._terminated, run=run, warnings=tuple(self._warnings)))
        except Exception as error:
            if not self._has_complained:
                log(f"can't report: {error!r}")
            self._has_complained = True
