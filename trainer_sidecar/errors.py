"""The errors of saving and restoring, by what the caller should do about them.

Ranks tell each other which of these a failure was, so they are defined below both `checkpoint` and `distributed`.
Users import them from `trainer_sidecar.checkpoint`.
"""


class DamagedError(Exception):
    """A file is not as it was written. An older checkpoint may still be good."""


class RestoreError(Exception):
    """Checkpoints exist, but training cannot resume from them, and a restart will not change that."""


class PathInUseError(RestoreError):
    """The checkpoint path belongs to another job."""


class NonFiniteError(ArithmeticError):
    """Weights have turned NaN or infinite. Every rank raises this together, and none has saved them."""


class SaveError(Exception):
    """A save committed nothing. Every rank raises this together, so training can continue."""


def describe(error: BaseException) -> str:
    """Return the text of `error` for a user, preceded by its class unless the text explains itself."""
    if isinstance(error, (OSError, DamagedError, RestoreError, SaveError)):
        return str(error)
    return f"{type(error).__name__}: {error}"
