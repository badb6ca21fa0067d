"""The fork server's last import: what every rank would otherwise do again."""

import gc

import tests.integration.training.scripts  # noqa: F401
from trainer_sidecar.training.preload import import_ahead

import_ahead()
gc.freeze()  # or each rank's first full collection walks, and so copies, all of torch
