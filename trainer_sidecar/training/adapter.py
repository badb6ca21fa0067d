"""What a `TrainingSession` needs to know about one kind of training loop.

The session decides when to resume, snapshot, save and stop, and does the I/O. An adapter connects it to a loop in both
directions. It calls the session as the loop runs (see `TrainingSession` for the order), and it implements `Adapter`,
through which the session gets the objects to save and hands back what it has restored.

`loop_adapter.LoopAdapter` serves a plain loop. To add a framework, start from `trainer_sidecar.integrations`, whose
`FrameworkAdapter` implements most of this for any trainer.
"""

from __future__ import annotations

import enum
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from trainer_sidecar.checkpoint.restoring import Restored
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.checkpoint.state_dicts import PackedState, Stateful
from trainer_sidecar.training.ddp import DdpWrappers


class Place(str, enum.Enum):
    """Where in the loop the state is saved. Framework checkpoints store these values."""

    BEFORE_STEP = "before_step"
    BEFORE_VALIDATION = "before_validation"
    END = "end"


class NativeFormat(Protocol):
    """A framework's own checkpoint format. rtj commits, fences and prunes the folders, and the framework loads them."""

    name: str  # stored in each checkpoint, so that no other framework resumes from it

    def write(self, folder: Path) -> Exception | None:
        """Save into `folder`, on all ranks. Return an error that all ranks can be told of, and raise any other."""


class Adapter(Protocol):
    """Subclass this, and implement the abstract methods. The session calls each method on all ranks."""

    path_argument: str  # how a script passes a checkpoint path, for messages
    native_format: NativeFormat | None = None  # without one, checkpoints hold `state()` in rtj's own format

    @abstractmethod
    def trained(self) -> Mapping[str, object]:
        """The modules and optimizers whose weights must be finite before a save."""

    @abstractmethod
    def state(self) -> Mapping[str, Stateful]:
        """The objects that snapshots hold, by name. They must stay the same from `TrainingSession.begin` on."""

    @abstractmethod
    def position(self, place: Place) -> Mapping[str, Any]:
        """What this rank needs to resume besides the state, such as its random state and its place in the data.

        Checkpoints and snapshots both store it, so it may hold only built-in types.
        """

    @abstractmethod
    def load(self, restored: Restored | None) -> None:
        """Continue from `restored`, whose `progress` is a saved `position`. None means that nothing was ever saved.

        A snapshot, or a checkpoint in rtj's format, is already loaded into `state_to_load()`. A native checkpoint is
        only chosen and verified: the adapter has the framework load it from `restored.path`.
        """

    # Optional.

    def state_to_load(self) -> Mapping[str, Stateful]:
        """Like `state`, at the time of the resume. It may have placeholders for objects that don't exist yet."""
        return self.state()

    def why_no_snapshots(self) -> str | None:
        """The reason why a snapshot would not resume as exactly as a checkpoint, if there is one.

        The session asks before the resume and again at `begin`. Given a reason, it warns and uses only checkpoints.
        """
        return None

    def ddp_wrappers(self) -> DdpWrappers | None:
        """The DDP wrappers of the state. What they keep equal on all ranks is stored once, not once for each rank."""
        return None

    def fixes_world_size(self) -> bool:
        """On rank 0: whether the state could not be restored exactly at another world size."""
        return False

    def prepare_to_load(self, position: Mapping[str, Any], entries: Mapping[str, PackedState]) -> Sequence[Any]:
        """Shape the objects as they were when saved, before their fit is checked. See `restoring.Prepare`."""
        return ()

    def before_load(self, position: Mapping[str, Any]) -> None:
        """Called once the saved state is known to fit, and before its tensors are read. It may be a collective call."""
        return

    def before_save(self) -> None:
        """Called before a save in rtj's format takes the state. It may raise to refuse the run."""
        return

    def after_save(self, save: Save) -> None:
        """Called once a save in rtj's format has taken the state, which may be before it is written."""
        return
