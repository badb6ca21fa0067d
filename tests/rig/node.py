"""A node of the rig: one real supervisor, which a test can freeze, kill or power off."""

import contextlib
import shutil
import signal
import time

from rtj.policy.observed_state import PodLink
from tests.integration.supervisor.pod import Pod as Supervisor
from trainer_sidecar.protocol.pod import urgent_fields
from trainer_sidecar.sidecar.latest_report import LatestReport
from trainer_sidecar.supervisor import processes
from trainer_sidecar.supervisor.processes import send_signal


class Node:
    """`on_news` is called, from any thread, where the operator would make a pass."""

    def __init__(self, folder, name, command, env, on_news):
        self.name = name
        self.signals = []
        self.off_since = None
        self.reports = []  # each with the time at which it came
        self.latest_report = LatestReport()
        self._on_news = on_news
        self.supervisor = Supervisor(folder, name, command, env, self._hear)

    @property
    def link(self):
        report = self.latest_report.current()
        return report and PodLink(report, self.off_since)

    @property
    def exit_code(self):
        """The trainer container's exit code, as a kubelet would report it."""
        code = None if self.off_since else self.supervisor.process.poll()
        return code if code is None or code >= 0 else 128 - code

    def order(self, orders, dead_addresses):
        if self.off_since is None and orders != self.supervisor.desired:
            with contextlib.suppress(ConnectionError):
                self.supervisor.send_desired(**vars(orders))
        unreachable = tuple(address for address in orders.probe if address in dead_addresses)
        if self.link and self.link.report.unreachable != unreachable:
            self.latest_report.set_unreachable(unreachable)
            self._on_news()

    def freeze(self):
        """Stop every process of the trainer container, and return them."""
        root, stopped = self.supervisor.process, set()
        if root.poll() is not None:
            return stopped
        while new := {root.pid, *(each.pid for each in processes.descendants(processes.scan(), root.pid))} - stopped:
            for pid in new:
                send_signal(pid, signal.SIGSTOP)
            stopped |= new
        return stopped

    def kill(self):
        for pid in self.freeze():
            send_signal(pid, signal.SIGKILL)
        self.supervisor.process.wait()
        if snapshots := self.supervisor.desired.snapshots:
            shutil.rmtree(snapshots.folder, ignore_errors=True)

    def power_off(self):
        """Unlike a real node's, its connections close, since its kernel lives on."""
        self.off_since = time.time()
        self._on_news()
        self.kill()

    def _hear(self, report):
        if self.off_since:
            return
        before = self.latest_report.current()
        if report:
            self.reports.append((time.time(), report))
            self.latest_report.set_report(report)
        else:
            self.latest_report.set_gone()
        if not (before and report) or urgent_fields(before) != urgent_fields(self.latest_report.current()):
            self._on_news()
