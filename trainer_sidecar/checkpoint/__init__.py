"""All-or-nothing checkpoints that an earlier attempt's ranks cannot disturb. docs/checkpoints.md has the format."""

from trainer_sidecar.checkpoint.errors import NonFiniteError, RestoreError, SaveError
from trainer_sidecar.checkpoint.folder import newest_checkpoint

__all__ = ["NonFiniteError", "RestoreError", "SaveError", "newest_checkpoint"]
