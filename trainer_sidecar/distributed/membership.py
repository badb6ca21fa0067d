"""A rank's place among the other ranks of one attempt, kept apart from the rank's process.

Everything that talks to other ranks belongs to a `Membership`: the control group, the consensus, and whatever is
registered with `close_with`, such as the replication of snapshots. Closing it ends their threads and connections, so
the same process can build another from a new `RendezvousInfo`. The stop signal's handler, the supervisor client,
telemetry and the snapshots' shared memory belong to the process, and outlive it.

At present a fault restarts every rank, so most processes build only one.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from trainer_sidecar.distributed.consensus import StepConsensus, StoreVote
from trainer_sidecar.distributed.control_group import ControlGroup, world_size
from trainer_sidecar.protocol import constants


@dataclass(frozen=True)
class RendezvousInfo:
    """Where the ranks of one attempt find each other, and which of them this process is."""

    attempt: int
    store: Any  # a `torch.distributed.Store` that all ranks reach, or None for a rank that trains alone
    rank: int
    world_size: int

    @classmethod
    def from_default_group(cls) -> RendezvousInfo:
        """Describe the script's default process group, or this process alone if there is none."""
        text = os.environ.get(constants.ATTEMPT_ENV, "")
        attempt = int(text) if text.isdecimal() else 0
        if world_size() == 1:
            return cls(attempt, None, 0, 1)
        return cls(attempt, dist.distributed_c10d._get_default_store(), dist.get_rank(), world_size())


class Membership:
    """The connections and threads that join this rank to the others. Creating one is a collective call.

    `on_stop` is called when the ranks have decided to stop, and `on_store_lost` when they can no longer vote. Both may
    be called from any thread.
    """

    def __init__(
        self, info: RendezvousInfo, on_stop: Callable[[], None], on_store_lost: Callable[[Exception], None]
    ) -> None:
        with contextlib.ExitStack() as resources:
            self.control_group = group = ControlGroup(info.store, info.rank, info.world_size, info.attempt)
            resources.callback(group.close)
            voting = (
                StoreVote(group.store, group.connect_to_store(), group.rank, group.size) if group.size > 1 else None
            )
            self.consensus = StepConsensus(voting, on_stop, on_store_lost)
            resources.callback(self.consensus.close)
            self._resources = resources.pop_all()

    def close_with(self, close: Callable[[], object]) -> None:
        """Have `close` called when this membership ends: newest first, and before the control group is closed."""
        self._resources.callback(close)

    def close(self) -> None:
        """Leave the other ranks. This is not a collective call, so it works after a peer has died."""
        self._resources.close()
