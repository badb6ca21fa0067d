"""A quick exit for a rank that has failed or was stopped, since a restart waits for it.

The script's own part of the exit stays: threads are joined, exit handlers run, and its objects are finalized. What goes
is the taking apart of the preloaded libraries, which is most of the time.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import stat
import sys
import weakref
from functools import partial
from types import ModuleType
from typing import Any

_BUFFERING = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class Ending:
    """Make it in the fork server, once the libraries are loaded."""

    def __init__(self) -> None:
        self._preloaded = dict(sys.modules)
        self._names_of_main = [name for name, module in sys.modules.items() if module is sys.modules["__main__"]]
        self._border = ModuleType("rtj_border")
        self._unregistering_operators = [
            each
            for each in list(getattr(weakref.finalize, "_registry", ()))  # a search of all objects takes 0.2 s
            if (call := each.peek()) and _module_of(call[1]) == "torch.library"
        ]

    def prepare(self) -> None:
        """Call this before the script runs, so that the script's own exit handlers come first."""
        atexit.register(_flush_files)
        # Python empties modules from the newest to the oldest, so at this one it is done with the script's.
        sys.modules[self._border.__name__] = self._border
        _renew_main(self._names_of_main)

    def hurry(self, code: int) -> None:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # so that no library is freed
        for finalizer in self._unregistering_operators:
            finalizer.detach()
        vars(self._border)["exit"] = _ExitWhenFreed(code)


class _ExitWhenFreed:
    def __init__(self, code: int) -> None:
        self._steps = gc.collect, partial(ctypes.CDLL(None).fflush, None), partial(os._exit, code)
        self._streams = sys.__stdout__, sys.__stderr__

    def __del__(self) -> None:
        collect, flush_native_streams, leave = self._steps
        try:
            collect()
            flush_native_streams()
            for stream in self._streams:
                if stream and not stream.closed:
                    stream.flush()
        finally:
            leave()


def _renew_main(names: list[str]) -> None:
    """The server's own is frozen, so the collector could not finalize the script's globals in their order."""
    frozen, main = sys.modules["__main__"], ModuleType("__main__")
    vars(main).update(vars(frozen))
    for name in names:
        del sys.modules[name]  # so that it is among the newest
        sys.modules[name] = main


def _module_of(function: object) -> object:
    return getattr(function, "__module__", None)


def _flush_files() -> None:
    """A file that the script left open is never finalized if a preloaded library can reach it, as through a hook."""
    files: list[Any] = [each for each in gc.get_objects() if type(each) in _BUFFERING]
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe might block
                file.flush()
