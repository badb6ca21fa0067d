import copy
import signal

from trainer_sidecar.training.data.loader import ResumableLoader


def feed_of(data, position=None, rank=0, restored=(), **options):
    feed = ResumableLoader(data, rank, signal.SIGTERM, restored, **options)
    feed.position = copy.deepcopy(position) or feed.position
    return feed
