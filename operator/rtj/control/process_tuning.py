"""Tunes the operator's file limit, malloc and garbage collector for thousands of connections."""

import asyncio
import ctypes
import gc
import linecache
import resource
import time

_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD = -3
_OBJECTS_PER_COLLECTION = 50_000  # reconciling a large job makes this many, and frees them without the collector
_COLLECT_SECONDS = 5.0
_COLLECT_SHARE = 0.002  # the largest share of time to spend on it


def prepare_for_many_pods() -> None:
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # each sidecar holds a socket
    # Each TLS connection has a large buffer that it hardly uses. A fixed threshold keeps those in untouched mmap pages.
    # glibc would otherwise raise the threshold, and take them from resident heap memory.
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


async def collect_garbage_forever() -> None:
    """Collect on a timer. Python goes by object counts, and a closed connection has few objects but a large buffer."""
    while True:
        began = time.thread_time()
        linecache.clearcache()  # it keeps every file that a logged traceback has quoted
        gc.collect()
        if trim := getattr(_LIBC, "malloc_trim", None):
            trim(0)  # or the peak of a burst of retries would stay
        await asyncio.sleep(max(_COLLECT_SECONDS, (time.thread_time() - began) / _COLLECT_SHARE))
