"""Everything of rtj that runs in a training pod: the `sidecar`, the `supervisor`, and the ranks' own code.

A script needs only `Training` and `section` from here, or a callback from `integrations`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer_sidecar.telemetry.sections import section
    from trainer_sidecar.training.loop import Training

__all__ = ["Training", "section"]


def __getattr__(name: str) -> object:
    # The supervisor, sidecar and operator import this package too, and must not import torch.
    if name == "Training":
        from trainer_sidecar.training.loop import Training

        return Training
    if name == "section":
        from trainer_sidecar.telemetry.sections import section

        return section
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
