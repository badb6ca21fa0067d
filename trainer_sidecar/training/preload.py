"""The imports that the fork server does once, so that no rank does them between its start and its first step."""

import importlib
import pickle

# What `Training` and torch would otherwise import between a rank's start and the end of its first step or save.
_NEEDED_BY_THE_FIRST_STEP = (
    "trainer_sidecar.training.loop",
    "torch._dynamo",  # by the first optimizer
    "torch.profiler._cupti_monitor",  # by the first record_function, as in DDP and the DataLoader
    "torch.utils.serialization.config",  # by torch.save and torch.load
    "encodings.idna",  # by getaddrinfo
    "multiprocessing.popen_fork",  # these by a DataLoader's workers
    "multiprocessing.queues",
    "multiprocessing.synchronize",
    "multiprocessing.resource_sharer",
)


def import_ahead() -> None:
    """Keeps the process safe to fork: it runs no tensor op, starts no thread and leaves CUDA alone."""
    for name in _NEEDED_BY_THE_FIRST_STEP:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not name.startswith(error.name or ""):  # torch's private modules come and go
                raise
    importlib.import_module("trainer_sidecar.distributed.safe_pickle").message_classes()  # fills its cache
    pickle.loads(pickle.dumps(importlib.import_module("torch").strided))  # and torch's, for a checkpoint's metadata
