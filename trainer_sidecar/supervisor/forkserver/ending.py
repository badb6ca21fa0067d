"""Makes a forked rank finalize its script's objects at exit as a fresh one does, although the server's are frozen."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import stat
import sys
from types import ModuleType
from typing import Any

_BUFFERING = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


def prepare_exit() -> None:
    """Call this before the script runs, so that the script's own exit handlers come first."""
    atexit.register(_flush_files)
    _renew_main()


def _renew_main() -> None:
    """The server's own is frozen, so the collector could not finalize the script's globals in their order."""
    frozen, main = sys.modules["__main__"], ModuleType("__main__")
    vars(main).update(vars(frozen))
    for name in [name for name, module in sys.modules.items() if module is frozen]:
        del sys.modules[name]  # so that it is among the newest
        sys.modules[name] = main


def _flush_files() -> None:
    """A file that the script left open is never finalized if a preloaded library can reach it, as through a hook."""
    files: list[Any] = [each for each in gc.get_objects() if type(each) in _BUFFERING]
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe might block
                file.flush()
