"""`status.seconds`: where a job's time has gone."""

from enum import StrEnum
from typing import Annotated

from pydantic import Field

from rtj.api.model import Model, Timestamp


class Use(StrEnum):
    KEPT = "kept"
    WAITING = "waiting"
    STARTING = "starting"
    RESTARTING = "restarting"


class Seconds(Model):
    kept: float = 0.0
    """Steps that were kept, with whatever the script does between and after them."""

    redone: float = 0.0
    """Steps that were lost, and had to be done again."""

    waiting: float = 0.0
    """Waiting for capacity: a pod that the job needs had no node."""

    starting: float = 0.0
    """From placed pods to the first step, when the job is created or resumed, or reaches another torchrun."""

    noticing: float = 0.0
    """From the last step before a fault until rtj acted on it."""

    restarting: float = 0.0
    """From then until training went on, less waiting and loading."""

    saving: float = 0.0
    """Training held up by saves and snapshots."""

    loading: float = 0.0
    """Loading a snapshot or a checkpoint."""

    slowed: float = 0.0
    """What steps took beyond the healthy step time, in stretches in which a straggler was named."""


class Books(Model):
    until: Timestamp
    """The time up to which status.seconds is final."""

    use: Annotated[Use, Field(alias="use")]
    """What the time since then is counted as, until more is known."""

    open_seconds: float = 0.0
    """How much of that time has been counted."""

    attempt: int = 0
    """The newest attempt whose loading has been counted."""

    step: int | None = None
    """The step that had been reached at `until`."""

    saving_seconds: float = 0.0
    """What that attempt's saves had taken by then."""

    lag_seconds: float = 0.0
    """What the latest run of slow steps has taken beyond the healthy step time, with no straggler named yet."""

    step_seconds: float | None = None
    """What the latest steps were counted at, each."""
