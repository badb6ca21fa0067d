import itertools
import json
import shutil

import pytest

from tests.integration.frameworks.fork_server import ADAPTERS, ForkServer
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE

_undisturbed = {}  # by script and arguments: the results, and the logs


class Job:
    """Starts of one script on one folder. A step is two batches, and with two ranks an epoch is three steps.

    `pods` has a letter for each rank, which names the folder of its snapshots. Without it there are none.
    """

    def __init__(self, fork_server, adapter, folder):
        self.adapter, self.folder, self.checkpoints = adapter, folder, folder / "checkpoints"
        self._fork_server = fork_server
        folder.mkdir()

    def another(self):
        return Job(self._fork_server, self.adapter, self.folder / "another")

    def running(self, size=2, pods="", **arguments):
        return self._fork_server.running(self.adapter, size, pods, folder=self.folder, **arguments)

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

    def kill(self, batch, after_step, pods, **arguments):
        """Kill the last rank in that batch of this start, once every pod holds the snapshot of `after_step`."""
        events = {f"batch {batch}": ("die_after_snapshot", after_step)}
        outcome = self.run(len(pods), pods=pods, events=events, **arguments)
        assert outcome.exit_codes[-1] == -9, outcome.errors
        return outcome

    def lose_pods(self, pods):
        for pod in pods:
            shutil.rmtree(self.folder / pod)

    def logged(self, kind, rank=0):
        """The values of that kind which the rank has logged, over all starts."""
        path = self.folder / f"log-{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [value for logged, value in map(json.loads, lines) if logged == kind]

    def saved(self):
        return sorted(self.checkpoints.glob("epoch-*"))

    def assert_as_if_undisturbed(self, outcome, size=2, *, kills=0, **arguments):
        """The same weights, batches and validations as in one start. Each kill repeats only its own batch."""
        key = self.adapter, size, repr(arguments)
        if key not in _undisturbed:
            job = self.another()
            _undisturbed[key] = job.finish(size, **arguments).results, job._history(size - 1)
        weights, (batches, *rest) = _undisturbed[key]
        own_batches, *own_rest = self._history(size - 1)
        assert len(own_batches) == len(batches) + kills
        assert ([batch for batch, _ in itertools.groupby(own_batches)], own_rest) == (batches, rest)
        assert outcome.results == weights

    def _history(self, rank):
        return [self.logged(kind, rank) for kind in ("batch", "validated", "finished")]


@pytest.fixture(scope="session")
def fork_server():
    fork_server = ForkServer()
    yield fork_server
    fork_server.close()


@pytest.fixture(params=ADAPTERS)
def job(request, fork_server, tmp_path):
    return Job(fork_server, request.param, tmp_path / "job")
