"""The callback for the `Trainer` of transformers."""

from trainer_sidecar.integrations.huggingface.adapter import ResilienceCallback

__all__ = ["ResilienceCallback"]
