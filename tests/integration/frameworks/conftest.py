import functools
import json

import pytest

from tests.integration.frameworks.fork_server import ForkServer
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE


class Job:
    """Starts of one script on one folder. A step is two batches, and with two ranks an epoch is three steps."""

    def __init__(self, fork_server, framework, folder):
        self.framework, self.folder, self.checkpoints = framework, folder, folder / "checkpoints"
        self.running = functools.partial(fork_server.running, framework, folder=folder)
        self._fork_server = fork_server
        folder.mkdir()

    def another(self):
        return Job(self._fork_server, self.framework, self.folder / "another")

    def run(self, size=2, **arguments):
        with self.running(size, **arguments) as outcome:
            return outcome

    def finish(self, size=2, **arguments):
        outcome = self.run(size, **arguments)
        assert outcome.exit_codes == [0] * size, outcome.errors
        return outcome

    def stop(self, events, size=2, **arguments):
        outcome = self.run(size, events=events, **arguments)
        assert outcome.exit_codes == [STOPPED_EXIT_CODE] * size, outcome.errors
        return outcome

    def diary(self, kind, rank=0):
        path = self.folder / f"diary-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [value for noted, value in map(json.loads, lines) if noted == kind]

    def saved(self):
        return sorted(self.checkpoints.glob("epoch-*"))


@pytest.fixture(scope="session")
def fork_server():
    fork_server = ForkServer()
    yield fork_server
    fork_server.close()


@pytest.fixture(params=["lightning", "huggingface"])
def job(request, fork_server, tmp_path):
    return Job(fork_server, request.param, tmp_path / "job")
