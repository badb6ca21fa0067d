"""The process's files and memory."""

import asyncio
import ctypes
import gc
import linecache
import resource
import time

_LIBC = ctypes.CDLL(None)
_M_MMAP_THRESHOLD = -3
_OBJECTS_PER_COLLECTION = 50_000  # a pass over a large job makes as many, and frees them without one
_SWEEP_SECONDS = 5.0
_SWEEP_SHARE = 0.002  # of the time, at the most


def prepare_for_many_pods() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # each sidecar holds a socket
    # Each link's TLS has a large buffer that it hardly uses. glibc would come to cut those from used memory.
    if mallopt := getattr(_LIBC, "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)


async def sweep_for_ever() -> None:
    """Python collects by the count of objects. A closed connection's cycles have few, and a large buffer."""
    while True:
        began = time.thread_time()
        linecache.clearcache()  # it keeps every file that a logged traceback has quoted
        gc.collect()
        if trim := getattr(_LIBC, "malloc_trim", None):
            trim(0)  # or the peak of a burst of retries would stay
        await asyncio.sleep(max(_SWEEP_SECONDS, (time.thread_time() - began) / _SWEEP_SHARE))
