"""The fork server's last import: what every rank would otherwise do again."""

import gc

import tests.integration.training.scripts  # noqa: F401
from trainer_sidecar.callback import preload

preload()
gc.freeze()  # or each rank's first full collection walks, and so copies, all of torch
