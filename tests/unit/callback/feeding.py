import copy
import signal

from trainer_sidecar.callback.feed import Feed


def feed_of(data, position=None, rank=0, restored=(), **options):
    feed = Feed(data, rank, signal.SIGTERM, restored, **options)
    feed.position = copy.deepcopy(position) or feed.position
    return feed
