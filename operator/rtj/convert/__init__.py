"""Converts other operators' jobs into ResilientTrainingJobs. It is pure: text in, text and warnings out.

`conversion.convert` reads the input with `documents`, and passes each job to the `translate` function of its kind:
`pytorch_job`, `mpi_job`, `train_job`, `job_set` or `hyperpod_job`. That reads the job through `fields` and fills in a
`draft`. `commands` and `references` then adapt the pod template in the same way for every kind.

To add a kind, write its `translate`, and list it in `_GROUPS` and `_TRANSLATORS` of `conversion`.
"""

from rtj.convert.conversion import Conversion, convert
from rtj.convert.documents import BadManifestError, Source

__all__ = ["BadManifestError", "Conversion", "Source", "convert"]
