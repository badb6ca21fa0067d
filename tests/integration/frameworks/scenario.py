"""What the two scripts share: their data, their diary, and the things that a test has happen to them."""

import hashlib
import json
import os
import signal
from pathlib import Path

import torch

from tests.waiting import wait_for
from trainer_sidecar.distributed.consensus import StepConsensus
from trainer_sidecar.integrations import framework
from trainer_sidecar.supervisor.monitor.ranks import is_looping
from trainer_sidecar.telemetry.rank import telemetry
from trainer_sidecar.training import schedule

SAMPLES = 24


def samples():
    return torch.arange(SAMPLES)


def digest(model):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return hashlib.sha256(str([each.tolist() for each in whole]).encode()).hexdigest()


class Scenario:
    """`events` maps a moment, such as "batch 3" of this start, to what then happens to the last rank."""

    def __init__(self, folder, events):
        self.folder = Path(folder)
        self.rank = int(os.environ.get("RANK", 0))
        self._events = dict(events) if self.rank == int(os.environ.get("WORLD_SIZE", 1)) - 1 else {}
        self._counts = {}
        self.model = None
        framework._SHORT_VALIDATION_SECONDS = 3600  # however loaded the machine is
        adopt = StepConsensus._adopt

        def adopt_and_note(agreement, decision):
            adopt(agreement, decision)
            self._is_decided |= decision.stop or decision.save_requests > 0

        StepConsensus._adopt, self._is_decided = adopt_and_note, False

    def note(self, kind, value=None):
        with (self.folder / f"diary-{self.rank}").open("a") as diary:
            diary.write(json.dumps([kind, value]) + "\n")
        self.reach(kind)

    def note_validation_batch(self):
        self.note("validation batch", is_looping(telemetry.record))

    def reach(self, kind):
        self._counts[kind] = self._counts.get(kind, 0) + 1
        if event := self._events.get(f"{kind} {self._counts[kind]}"):
            getattr(self, event)()

    def signal(self):
        os.kill(os.getpid(), signal.SIGTERM)

    def stop(self):
        """Signal, and linger for the vote, which steps this short would outrun."""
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

    def spoil(self):
        next(self.model.parameters()).data.fill_(float("nan"))

    def fill_the_disk_for_good(self):
        schedule.pause_before_retry = lambda tries, *_: 0.0 if tries < 3 else None
        self._events.update({f"save {count}": "fill_the_disk" for count in range(99)})

    def fill_the_disk(self):
        raise OSError(28, "No space left on device")
