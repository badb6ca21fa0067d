"""Checkpoints that are committed whole or not at all, and that ranks of an earlier attempt cannot disturb.

docs/checkpoints.md describes the format. The modules, from the bottom up:

- `storage` is the interface behind which all checkpoint I/O goes, with the local backend.
- `manifest` and `commit` write and verify the files, fence off earlier attempts, and prune.
- `ownership` decides which job may use a checkpoint path.
- `state_dicts`, `dtensors`, `inventory`, `dedup` and `loading` take the script's objects apart and put them together.
- `dcp_io` reads and writes tensors in the format of torch.distributed.checkpoint (DCP).
- `saving` and `restoring` run a save or a restore on all ranks. `native` does both for a framework's own files.
- `memory` holds snapshots, which spare most restarts the trip to storage.

The supervisor imports `storage`, `manifest`, `commit` and `ownership`, so those use only the standard library.
"""

from trainer_sidecar.checkpoint.commit import newest_checkpoint
from trainer_sidecar.errors import NonFiniteError, RestoreError, SaveError

__all__ = ["NonFiniteError", "RestoreError", "SaveError", "newest_checkpoint"]
