"""What can go wrong with a checkpoint, by what the caller should do about it."""


class DamagedError(Exception):
    """A file is not as it was written. An older checkpoint may still be good."""


class RestoreError(Exception):
    """Checkpoints exist, but training cannot go on from them, and starting again will not change that."""


class PathInUseError(RestoreError):
    """The checkpoint path is another job's."""


class NonFiniteError(ArithmeticError):
    """Weights have turned NaN or infinite. Every rank raises this together, and none has saved them."""


class SaveError(Exception):
    """Nothing was committed. Every rank raises this together, so training can go on."""


def describe(error: BaseException) -> str:
    if isinstance(error, (OSError, DamagedError, RestoreError, SaveError)):
        return str(error)
    return f"{type(error).__name__}: {error}"
