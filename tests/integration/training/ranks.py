"""Real ranks for tests, forked from a parent that has imported torch, around a store hosted as the supervisor's is."""

import contextlib
import json
import multiprocessing
import os
import socket
import tempfile
import threading
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from tests.gpu.sharing import SHARED_GPU
from tests.waiting import wait_for
from trainer_sidecar.protocol import constants, wire
from trainer_sidecar.protocol.rank import FROM_RANK, FirstStep, Hello, RankWarning
from trainer_sidecar.protocol.telemetry_file import StepReader

PATIENCE = 90
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pytest", "torch._dynamo", "numpy.random", __name__, "tests.integration.training.preloaded"]
)


def host_store():
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


class FakeSupervisor:
    """Collects each rank's messages in `heard`, with the steps from its telemetry file among them."""

    def __init__(self, path):
        self.path = str(path)
        self.env = {constants.SUPERVISOR_SOCKET_ENV: self.path, constants.TELEMETRY_FILE_ENV: f"{self.path}-rank"}
        self.heard = {}
        self._step_readers = {}
        self._lock = threading.Lock()
        self._connections = {}
        self._readers = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(self.path)
        self._listener.listen()
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def tell(self, rank, message):
        self._connections[rank].sendall(wire.encode(message))

    def of(self, kind, rank=0):
        self._read_steps(rank)
        return [message for message in list(self.heard.get(rank, ())) if isinstance(message, kind)]

    def notes(self, reason):
        return [note.message for rank in self.heard for note in self.of(RankWarning, rank) if note.reason == reason]

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in [self._acceptor, *self._readers]:
            thread.join(PATIENCE)
        self._listener.close()
        for rank in self.heard:
            self._read_steps(rank)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                self._readers.append(threading.Thread(target=self._read, args=self._listener.accept()[:1], daemon=True))
                self._readers[-1].start()

    def _read(self, connection):
        with connection, connection.makefile("rb") as lines, contextlib.suppress(ConnectionResetError):
            if not (first := lines.readline()):  # the rank was killed as it connected
                return
            hello = wire.decode(first, Hello)
            self._connections[hello.rank] = connection
            with self._lock:
                self._step_readers.pop(hello.rank, None)
                self.heard[hello.rank] = [hello]
            for line in lines:
                message = wire.decode(line, *FROM_RANK)
                self._read_steps(hello.rank)
                if isinstance(message, FirstStep):
                    self._step_readers[hello.rank] = StepReader(message.path), message.session
                else:
                    self.heard[hello.rank].append(message)

    def _read_steps(self, rank):
        with self._lock:
            if rank in self._step_readers:
                reader, session = self._step_readers[rank]
                self.heard[rank] += reader.new_session_steps(session)


@dataclass
class Attempt:
    """Runs `script(**arguments)` in `size` ranks. What it returns must be JSON."""

    script: object
    size: int = 3
    arguments: dict = field(default_factory=dict)
    backend: str | None = "gloo"
    store: object = None

    def __enter__(self):
        self._scratch = tempfile.TemporaryDirectory(prefix="rtj-")  # short, for the socket
        self._folder = Path(self._scratch.name)
        self.supervisor = FakeSupervisor(self._folder / "socket")
        self.store = self.store or host_store()
        environment = {
            "WORLD_SIZE": str(self.size),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.store.port),
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHELASTIC_USE_AGENT_STORE": "True",
            **self.supervisor.env,
            constants.ATTEMPT_ENV: "7",
        }
        self.processes = [
            FORKS.Process(
                target=_rank, args=(rank, environment, self.backend, self.script, self.arguments, self._folder)
            )
            for rank in range(self.size)
        ]
        for process in self.processes:
            process.start()
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()
        self.supervisor.close()
        self.exit_codes = [process.exitcode for process in self.processes]
        self.results, self.errors = results_and_errors(self._folder, self.size)
        self._scratch.cleanup()

    def wait(self):
        wait_for(lambda: not any(process.is_alive() for process in self.processes), "the ranks to exit")


def run(script, size=3, backend="gloo", **arguments):
    with Attempt(script, size, arguments, backend) as attempt:
        attempt.wait()
    return attempt


def succeed(script, size=3, backend="gloo", **arguments):
    attempt = run(script, size, backend, **arguments)
    assert attempt.exit_codes == [0] * size, attempt.errors
    return attempt


def _write_outcome(path, outcome):
    """Write it atomically, since a survivor may be killed while it writes its error."""
    draft = path.with_suffix(".new")
    draft.write_text(json.dumps(outcome))
    draft.rename(path)


def results_and_errors(folder, size):
    """A rank that was killed, or that exited, has left neither."""
    paths = [folder / str(rank) for rank in range(size)]
    outcomes = [json.loads(path.read_text()) if path.exists() else {} for path in paths]
    return [each.get("result") for each in outcomes], [each.get("error") for each in outcomes]


def _rank(rank, environment, backend, script, arguments, folder):
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    if backend == "nccl":
        os.environ.update(SHARED_GPU, NCCL_HOSTID=f"rank-{rank}")
        torch.cuda.set_device(0)
    if backend:
        dist.init_process_group(backend)
    try:
        _write_outcome(folder / str(rank), {"result": script(**arguments)})
    except Exception as error:
        _write_outcome(folder / str(rank), {"error": f"{type(error).__name__}: {error}"})
        raise
    if backend == "nccl":  # or its last message may not get out before it exits
        dist.destroy_process_group()
