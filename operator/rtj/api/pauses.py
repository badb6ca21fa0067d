"""`status.pauses`: what the operator remembers of a job's quiet spells."""

from rtj.api.model import Model, Timestamp


class Pauses(Model):
    count: int = 0
    """The most pauses, such as saves and evaluations, that one attempt has come through."""

    longest_seconds: float = 0.0
    """The longest of them."""

    longest_idle_seconds: float = 0.0
    """The longest that a rank did nothing in one."""

    stall_time: Timestamp | None = None
    """When the present stall began, once it has been reported."""
