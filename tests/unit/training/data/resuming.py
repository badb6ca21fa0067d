import copy
import signal

from trainer_sidecar.training.data.loader import ResumableLoader


def resumable(data, position=None, rank=0, restored=(), **options):
    loader = ResumableLoader(data, rank, signal.SIGTERM, restored, **options)
    loader.position = copy.deepcopy(position) or loader.position
    return loader
