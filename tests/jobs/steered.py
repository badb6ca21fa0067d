"""What a test can do with a job that runs one of `scripts/`, on the sandbox or on the rig.

The test and the script talk through the job's working folder: the script appends what it does to `log`, runs the code
that the test puts in `do-<rank>`, and ends when `finish` exists.
"""

import json
import shutil
from abc import ABC, abstractmethod
from contextlib import contextmanager
from pathlib import Path

from tests import waiting

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
STORAGE_ALONE = {"enabled": False}  # as `snapshots`, for tests of what a fault does to checkpoints
_SCRIPTS = Path(__file__).with_name("scripts")


class SteeredJob(ABC):
    def __init__(self, folder):
        self.folder = folder
        for script in _SCRIPTS.glob("*.py"):
            shutil.copyfile(script, folder / script.name)

    @property
    @abstractmethod
    def status(self):
        """The job's status, as JSON."""

    @abstractmethod
    def events(self, reason=None):
        """The job's events, as JSON."""

    @abstractmethod
    def request_save(self, token):
        """Set the annotation `rtj.dev/save-request`."""

    def wait_for(self, condition, what, timeout=90):
        return waiting.wait_for(condition, what, timeout, pause=0.1)

    def wait_for_status(self, condition, what, timeout=120):
        def met():
            status = self.status
            if condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"the job ended before {what}"
            return None

        return self.wait_for(met, what, timeout)

    def wait_for_phase(self, phase, timeout=120):
        return self.wait_for_status(lambda status: status.get("phase") == phase, f"phase {phase}", timeout)

    def wait_for_recovery(self, incidents=1, timeout=120):
        """Return the newest incident, once there are that many and training has gone on."""

        def recovered(status):
            return len(status.get("incidents", [])) >= incidents and "downtimeSeconds" in status["incidents"][-1]

        status = self.wait_for_status(recovered, f"recovery from incident {incidents}", timeout)
        assert len(status["incidents"]) == incidents
        return status["incidents"][-1]

    @contextmanager
    def recovering(self):
        """Yield a dict that afterwards holds the one incident that the block caused, once training has gone on."""
        incident, before = {}, len(self.status["incidents"])
        yield incident
        incident.update(self.wait_for_recovery(before + 1))

    def wait_for_event(self, reason):
        return self.wait_for(lambda: self.events(reason), f"event {reason}")[-1]

    def log(self, event, **wanted):
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = [json.loads(line) for line in lines]
        return [entry for entry in entries if entry["event"] == event and wanted.items() <= entry.items()]

    def wait_for_steps(self, attempt=1, count=3, timeout=120):
        what = f"steps in attempt {attempt}"
        self.wait_for(lambda: len(self.log("step", rank=0, attempt=attempt)) >= count, what, timeout)
        return self

    def wait_for_more_steps(self, attempt=1, count=3):
        return self.wait_for_steps(attempt, len(self.log("step", rank=0, attempt=attempt)) + count)

    def run_in_rank(self, rank, code):
        """Have that rank run `code`, and return when it has begun to."""
        draft, instruction = self.folder / "draft", self.folder / f"do-{rank}"
        draft.write_text(code)
        draft.rename(instruction)
        self.wait_for(lambda: not instruction.exists(), f"rank {rank} to take its instruction")

    def finish(self):
        (self.folder / "finish").touch()
        return self.wait_for_phase("Succeeded")

    def assert_no_step_lost(self):
        steps = [entry["step"] for entry in self.log("step", rank=0)]
        assert steps == list(range(1, len(steps) + 1))
        assert {incident["stepsLost"] for incident in self.status.get("incidents", [])} <= {0}

    def save(self):
        """Ask for a checkpoint as a user would, and return its step."""
        before = self.status.get("checkpointStep")
        self.request_save(f"after-{before}")
        return self.wait_for_status(lambda status: status.get("checkpointStep") != before, "a save")["checkpointStep"]
