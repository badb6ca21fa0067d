"""Notices a script that prepares an import which, in a forked process, has already happened.

It may set a variable that the library reads as it loads, put its own copy first on `sys.path`, or install another.
"""

from __future__ import annotations

import builtins
import importlib
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from trainer_sidecar.supervisor.forkserver import copies

# Read by native code as it loads, where the fork server can't see it.
_READ_NATIVELY = {
    "numpy": re.compile(r"(OMP|OPENBLAS|MKL|NPY)_.*"),
    "torch": re.compile(
        r"(OMP|GOMP|KMP|MKL|GLOG)_.*|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|TORCH_(CPP_LOG_LEVEL|DISTRIBUTED_DEBUG)"
        r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|TORCH_(BLAS|LINALG|ROCM_FA)_PREFER_.*"
    ),
}


@dataclass(frozen=True)
class Loaded:
    """What the fork server has imported."""

    reads: Mapping[str, set[str]]  # the variables that each library read
    files: dict[str, str]  # of each module
    since: float


def watch_script(
    loaded: Loaded, servers_path: Sequence[str], on_too_late: Callable[[str], None], on_torch: Callable[[], None]
) -> None:
    """Watch until the script has imported each preloaded library, after which a fresh process is no different.

    `on_torch` is called where a fresh process would import torch.
    """
    waiting, path = dict(loaded.reads), list(servers_path)
    real_import_module = importlib.import_module
    real_import, real_putenv, real_unsetenv = builtins.__import__, os.putenv, os.unsetenv

    def check(key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if os.environ.get(name) == (None if value is None else os.fsdecode(value)):
            return
        for library, variables in waiting.items():
            native = _READ_NATIVELY.get(library)
            if name in variables or (native and native.fullmatch(name)):
                stand_down()
                on_too_late(f"the script sets {name}, which {library} reads when it is imported")
                return

    def putenv(key: Any, value: Any) -> None:
        check(key, value)
        real_putenv(key, value)

    def unsetenv(key: Any) -> None:
        check(key, None)
        real_unsetenv(key)

    def check_import(name: str) -> None:
        now = [entry for entry in sys.path if isinstance(entry, str)]
        earlier, path[:] = list(path), now
        if now != earlier and (hidden := copies.hidden_by(now, earlier, loaded.files)):
            stand_down()
            on_too_late(f"the script brings its own copy of {hidden}")
        for library in [library for library in waiting if f"{name}.".startswith(f"{library}.")]:
            if library in loaded.files and copies.changed_since([loaded.files[library]], loaded.since):
                stand_down()
                on_too_late(f"{library} was installed again after it had been preloaded")
            waiting.pop(library, None)
            waiting.pop("numpy", None)  # each of the others imports it
            if library == "torch":
                on_torch()
        if not waiting:
            stand_down()

    def watching_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0:
            check_import(name)
        return real_import(name, globals, locals, fromlist, level)

    def import_module(name: str, package: str | None = None) -> ModuleType:
        if os.putenv is putenv:  # the script may keep this function
            check_import(name)
        return real_import_module(name, package)

    def stand_down() -> None:
        os.putenv, os.unsetenv = real_putenv, real_unsetenv
        if builtins.__import__ is watching_import:
            builtins.__import__ = real_import
        if importlib.import_module is import_module:
            importlib.import_module = real_import_module

    os.putenv, os.unsetenv = putenv, unsetenv
    builtins.__import__, importlib.import_module = watching_import, import_module
