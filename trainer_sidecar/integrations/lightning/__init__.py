"""The callback for `lightning.pytorch` and `pytorch_lightning` alike."""

from trainer_sidecar.integrations.lightning.adapter import ResilienceCallback, job_size

__all__ = ["ResilienceCallback", "job_size"]
