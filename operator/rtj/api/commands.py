"""The status' record of how and when the pods run their commands."""

from rtj.api.model import Model, Timestamp


class Commands(Model):
    round: int = 1
    """Goes up whenever what a command has found, such as the newest checkpoint, may be out of date."""

    started: int = 0
    """The newest attempt whose calls of torchrun were compared, and whose ranks were then let start."""

    resuming_stage: int = 0
    """The call of torchrun whose ranks resume through rtj, so that the command need not run again."""

    disagreements: int = 0
    """How many rounds in a row the pods have disagreed about where to resume."""

    retry_time: Timestamp | None = None
    """When their commands run again."""

    false_starts: int = 0
    """How many attempts in a row were ended, without a fault, to start the command in another way."""

    per_pod: bool = False
    """Whether the script has turned out to start ranks of its own, and so runs once per pod."""

    cold: bool = False
    """Whether it has turned out that the script can't be forked, after its ranks had met."""

    own_store: bool = False
    """Whether the script has found a port in use, so that MASTER_PORT is left to it."""
