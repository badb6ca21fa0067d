"""Notices a script that sets a variable which a fresh process would read on import, and a forked one will not."""

from __future__ import annotations

import builtins
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

# Read by native code as it loads, where the fork server can't see it.
_READ_NATIVELY = {
    "numpy": re.compile(r"(OMP|OPENBLAS|MKL|NPY)_.*"),
    "torch": re.compile(
        r"(OMP|GOMP|KMP|MKL|GLOG)_.*|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|TORCH_(CPP_LOG_LEVEL|DISTRIBUTED_DEBUG)"
        r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|TORCH_(BLAS|LINALG|ROCM_FA)_PREFER_.*"
    ),
}


def watch_environment(
    reads: Mapping[str, set[str]], on_too_late: Callable[[str], None], on_torch: Callable[[], None]
) -> None:
    """Watch until the script has imported each preloaded library, after which a fresh process is no different.

    `on_torch` is called where a fresh process would import torch.
    """
    waiting = dict(reads)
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

    def watching_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0:
            for library in [library for library in waiting if f"{name}.".startswith(f"{library}.")]:
                del waiting[library]
                waiting.pop("numpy", None)  # each of the others imports it
                if library == "torch":
                    on_torch()
            if not waiting:
                stand_down()
        return real_import(name, globals, locals, fromlist, level)

    def stand_down() -> None:
        os.putenv, os.unsetenv = real_putenv, real_unsetenv
        if builtins.__import__ is watching_import:
            builtins.__import__ = real_import

    os.putenv, os.unsetenv = putenv, unsetenv
    builtins.__import__ = watching_import
