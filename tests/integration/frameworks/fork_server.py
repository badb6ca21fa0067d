"""Real ranks, forked from a process that has imported the frameworks, which takes longer than any test here."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.integration.training import ranks
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.wire import encode

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
ADAPTERS = ("loop", "lightning", "huggingface")  # each has its `NAME_script.py` in this folder


@dataclass
class Outcome:
    supervisor: ranks.FakeSupervisor
    pids: list = None
    exit_codes: list = None
    results: list = None
    errors: list = None

    def steps(self, kind, rank=0):
        """The step of each message of that kind from the rank."""
        return [message.step for message in self.supervisor.of(kind, rank)]


class ForkServer:
    def __init__(self):
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = ranks.FORKS.Process(target=_serve, args=(theirs,))
        self._process.start()

    def close(self):
        self._process.kill()
        self._process.join()

    @contextlib.contextmanager
    def running(self, adapter, size, pods, **arguments):
        """Run that adapter's script. When the block ends, so have the ranks, and the outcome is filled in."""
        with tempfile.TemporaryDirectory(prefix="rtj-") as scratch:  # short, for the socket
            folder, store = Path(scratch), ranks.host_store()
            outcome = Outcome(ranks.FakeSupervisor(folder / "socket"))
            environment = {**outcome.supervisor.env, constants.ATTEMPT_ENV: "7"}
            if size > 1:
                environment |= {
                    "WORLD_SIZE": str(size),
                    "LOCAL_WORLD_SIZE": str(size),
                    "MASTER_ADDR": "127.0.0.1",
                    "MASTER_PORT": str(store.port),
                    "GLOO_SOCKET_IFNAME": "lo",
                    "OMP_NUM_THREADS": "1",
                    "TORCHELASTIC_USE_AGENT_STORE": "True",
                    "TORCHELASTIC_RUN_ID": "job",
                }
            self._pipe.send((adapter, size, pods, environment, arguments, folder))
            outcome.pids = pids = self._receive()
            try:
                yield outcome
                outcome.exit_codes = self._receive()
            except BaseException:
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                self._receive()
                raise
            finally:
                outcome.supervisor.close()
            outcome.results, outcome.errors = ranks.results_and_errors(folder, size)

    def _receive(self):
        assert self._pipe.poll(ranks.PATIENCE), "Gave up waiting for the ranks"
        return self._pipe.recv()


def _serve(pipe):
    os.environ.update(OFFLINE)
    scripts = {name: importlib.import_module(f"{__package__}.{name}_script").train for name in ADAPTERS}
    gc.freeze()
    forks = multiprocessing.get_context("fork")
    while True:
        adapter, size, pods, environment, arguments, folder = pipe.recv()
        common = (environment, scripts[adapter], arguments, folder)
        processes = [forks.Process(target=_rank, args=(rank, size, pods, *common)) for rank in range(size)]
        for process in processes:
            process.start()
        pipe.send([process.pid for process in processes])
        for process in processes:
            process.join()
        pipe.send([process.exitcode for process in processes])


def _rank(rank, size, pods, environment, script, arguments, folder):
    def with_its_launchers_variables(**arguments):
        if size == 1:
            del os.environ["RANK"], os.environ["LOCAL_RANK"]
        if pods:
            config = SnapshotConfig(str(arguments["folder"] / pods[rank]), f"node-{pods[rank]}")
            os.environ[constants.SNAPSHOTS_ENV] = encode(config).decode()
        return script(**arguments)

    ranks._rank(rank, environment, None, with_its_launchers_variables, arguments, folder)
