"""What the scripts share: their data, their log, and the faults that a test injects into them."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch

from tests.waiting import wait_for
from trainer_sidecar.checkpoint.memory import planning, writer
from trainer_sidecar.distributed.consensus import StepConsensus
from trainer_sidecar.integrations import framework
from trainer_sidecar.protocol import constants, snapshot_slots
from trainer_sidecar.supervisor.monitor.ranks import is_looping
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training import checkpointer

SAMPLES = 24


def samples():
    return torch.arange(SAMPLES)


def digest(model):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return hashlib.sha256(str([each.tolist() for each in whole]).encode()).hexdigest()


class Scenario:
    """`events` maps a moment, such as "batch 3" of this start, to a method that the last rank then calls.

    The method is given by its name, or by a tuple of its name and its arguments.
    """

    def __init__(self, folder, events):
        self.folder = Path(folder)
        self.rank = int(os.environ.get("RANK", 0))
        self._events = dict(events) if self.rank == int(os.environ.get("WORLD_SIZE", 1)) - 1 else {}
        self._counts = {}
        self.model = None
        framework._SHORT_VALIDATION_SECONDS = 3600  # however loaded the machine is
        planning.interval_steps = lambda *_: 1  # a snapshot at every step, which is never skipped
        writer._MIN_IDLE_WAIT_SECONDS = 60
        adopt = StepConsensus._adopt

        def adopt_and_note(consensus, decision):
            adopt(consensus, decision)
            self._is_decided |= decision.stop or decision.save_requests > 0

        StepConsensus._adopt, self._is_decided = adopt_and_note, False

    def note(self, kind, value=None):
        with (self.folder / f"log-{self.rank}").open("a") as log:
            log.write(json.dumps([kind, value]) + "\n")
        self.reach(kind)

    def note_validation_batch(self):
        self.note("validation batch", is_looping(telemetry.record))

    def join_a_job(self):
        """Only in a job does each of a script's trainings get its own folder under one path."""
        self.note("attempt")
        attempt = (self.folder / f"log-{self.rank}").read_text().count('"attempt"')
        os.environ.update({constants.JOB_ENV: "default/job", constants.JOB_UID_ENV: "uid"})
        os.environ[constants.ATTEMPT_ENV] = str(attempt)

    def make_scaler(self):
        """Its scale grows every other step, and would not be the same after a resume that lost its state."""
        return torch.amp.GradScaler("cpu", init_scale=2.0, growth_factor=3.0, growth_interval=2)

    def reach(self, kind):
        self._counts[kind] = self._counts.get(kind, 0) + 1
        if event := self._events.get(f"{kind} {self._counts[kind]}"):
            name, *arguments = event if isinstance(event, tuple) else (event,)
            getattr(self, name)(*arguments)

    def signal(self):
        os.kill(os.getpid(), signal.SIGTERM)

    def stop(self):
        """Signal, and wait for the vote. Steps this short would otherwise end before it does."""
        self.signal()
        self.await_decision()

    def stop_with_workers(self):
        for pid in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
            if os.fork() == 0:  # from another process, as under torchrun
                os.kill(int(pid), signal.SIGTERM)
                os._exit(0)
        self.stop()

    def await_decision(self):
        wait_for(lambda: self._is_decided, "the vote")

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def die_after_snapshot(self, step):
        def count_copies():
            copies = map(snapshot_slots.read_copy, self.folder.glob("?/*/*"))
            return sum(each.header.snapshot_id.step == step for each in copies if each)

        size = int(os.environ.get("WORLD_SIZE", 1))
        wait_for(lambda: count_copies() == size * min(size, 2), "each shard and its replica")
        self.die()

    def make_weights_nan(self):
        next(self.model.parameters()).data.fill_(float("nan"))

    def fill_the_disk_for_good(self):
        checkpointer.pause_before_retry = lambda tries, *_: 0.0 if tries < 3 else None
        self._events.update({f"save {count}": "fill_the_disk" for count in range(99)})

    def fill_the_disk(self):
        raise OSError(28, "No space left on device")
