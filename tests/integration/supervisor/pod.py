"""A real supervisor, started as the kubelet would start it, with the test in the place of sidecar and operator."""

import contextlib
import dataclasses
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from tests.waiting import wait_for
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState, PodReport
from trainer_sidecar.protocol.wire import decode, encode
from trainer_sidecar.sidecar.install import install

# What a machine may need to find its GPUs and its compiled modules.
_MACHINE = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "PYTHONPYCACHEPREFIX")


def base_environment():
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    return {
        "PATH": path,
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: os.environ[name] for name in _MACHINE if name in os.environ},
    }


class Pod:
    def __init__(self, folder, name, command, env, on_report=lambda report: None):
        """`on_report` is called from a thread, and last with None."""
        self._on_report = on_report
        volume = folder / name
        volume.mkdir()
        install(volume)
        self._log = folder / f"{name}.log"
        self.report = PodReport()
        self.reports = []
        self.desired = DesiredPodState(run_id="job", node_rank=0, nodes=1)
        with socket.socket(socket.AF_UNIX) as listener, self._log.open("a") as log:
            listener.bind(str(volume / constants.SIDECAR_SOCKET))
            listener.listen()
            listener.settimeout(60)
            self.process = subprocess.Popen(
                ["sh", volume / constants.LIBRARY / "trainer_sidecar/supervisor/start.sh", *command],
                env={**base_environment(), **env},
                cwd=folder,
                stdout=log,
                stderr=log,
            )
            self._connection, _ = listener.accept()
        threading.Thread(target=self._listen, daemon=True).start()
        self.wait(lambda report: report.store_port, "a first report")

    def _listen(self):
        try:
            for line in self._connection.makefile("rb"):
                self.reports.append(decode(line, PodReport))
                self.report = self.reports[-1]
                self._on_report(self.report)
        except ConnectionResetError:
            pass
        self._on_report(None)

    @property
    def log(self):
        return self._log.read_text()

    def send_desired(self, **changes):
        self.desired = dataclasses.replace(self.desired, **changes)
        self._connection.sendall(encode(self.desired))

    def wait(self, condition, what):
        """Return the report that met the condition. A newer one may have come since."""
        try:
            return wait_for(lambda: condition(report := self.report) and report, what)
        except AssertionError as error:
            raise AssertionError(f"{error}. The last report, with the stacks of quiet ranks: {self.report}") from None

    def wait_until_ready(self, stage=1):
        return self.wait(lambda report: report.ready_stage == stage, f"stage {stage}")

    def begin(self, number, leader=None, **attempt):
        port = (leader or self).report.store_port
        self.send_desired(attempt=DesiredAttempt(number, "127.0.0.1", port, **attempt))
        self.wait(lambda report: report.run and report.run.attempt == number, f"attempt {number}")

    def amend(self, **changes):
        self.send_desired(attempt=dataclasses.replace(self.desired.attempt, **changes))

    def wait_until_ranks_end(self):
        return self.wait(lambda report: report.run.started_at and not report.run.alive, "the ranks to end").run

    def train(self, number=1):
        self.begin(number)
        return self.wait_until_ranks_end()

    def exit_code(self):
        return self.process.wait(timeout=60)

    def close(self):
        if self.process.poll() is None:
            with contextlib.suppress(ConnectionError):  # it may be exiting by itself
                self.send_desired(attempt=None, leave=True)
            self.process.send_signal(signal.SIGTERM)
        self.exit_code()
        self._connection.close()


def train_together(pods, number):
    """The first pod hosts the store, and offers another port as soon as it has begun."""
    for pod in reversed(pods):
        pod.begin(number, leader=pods[0])
    return [pod.wait_until_ranks_end() for pod in pods]


def read_pid(path):
    return int(wait_for(lambda: path.exists() and path.read_text(), path.name))


def is_alive(pid):
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False
