"""All-or-nothing checkpoints that an earlier attempt's ranks cannot disturb. docs/checkpoints.md has the format."""

from trainer_sidecar.checkpoint.commit import newest_checkpoint
from trainer_sidecar.errors import NonFiniteError, RestoreError, SaveError

__all__ = ["NonFiniteError", "RestoreError", "SaveError", "newest_checkpoint"]
