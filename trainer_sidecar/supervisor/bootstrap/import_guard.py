"""Notices a script that prepares an import which, in a forked process, has already happened.

It may set a variable that the library reads as it loads, put its own copy first on `sys.path`, or install another.

Whether a fresh process would import the same files as the fork server has.
"""

from __future__ import annotations

import builtins
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from types import ModuleType
from typing import Any

# Read by native code as it loads, where the fork server can't see it.
_READ_NATIVELY = {
    "numpy": re.compile(r"(OMP|OPENBLAS|MKL|NPY)_.*"),
    "torch": re.compile(
        r"(OMP|GOMP|KMP|MKL|GLOG)_.*|PYTORCH_(CUDA_|HIP_)?ALLOC_CONF|TORCH_(CPP_LOG_LEVEL|DISTRIBUTED_DEBUG)"
        r"|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE|TORCH_(BLAS|LINALG|ROCM_FA)_PREFER_.*"
    ),
}


@dataclass(frozen=True)
class Preloaded:
    """What the fork server has imported."""

    reads: Mapping[str, set[str]]  # the variables that each library read
    files: dict[str, str]  # of each module
    since: float


def watch_script(
    loaded: Preloaded, servers_path: Sequence[str], on_too_late: Callable[[str], None], on_torch: Callable[[], None]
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
        if now != earlier and (hidden := hidden_by(now, earlier, loaded.files)):
            stand_down()
            on_too_late(f"the script brings its own copy of {hidden}")
        for library in [library for library in waiting if f"{name}.".startswith(f"{library}.")]:
            if library in loaded.files and changed_since([loaded.files[library]], loaded.since):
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


_OURS = ("__main__", "__mp_main__", "sitecustomize", "trainer_sidecar")


def files_of_modules() -> dict[str, str]:
    """Return those of the modules that are loaded, by name. A lazy module would load itself if it were asked."""
    modules = ((name, each) for name, each in list(sys.modules.items()) if issubclass(type(each), ModuleType))
    specs = ((name, ModuleType.__getattribute__(each, "__dict__").get("__spec__")) for name, each in modules)
    return {
        name: spec.origin
        for name, spec in specs
        if spec and spec.has_location and spec.name == name and name.partition(".")[0] not in _OURS
    }


def changed_since(files: Iterable[str], moment: float) -> str | None:
    """Return a file that was written or removed, as by `pip install`."""
    for path in files:
        try:
            if os.stat(path).st_ctime > moment:
                return path
        except NotADirectoryError:  # it is in an archive
            continue
        except OSError:
            return path
    return None


def hidden_by(path: Sequence[str], earlier: Sequence[str], files: dict[str, str]) -> str | None:
    """Return a loaded library of which the search path now leads to another copy."""
    names: Iterable[str] = files  # not read yet: in a fork, that copies a thousand pages of memory
    if [entry for entry in path if entry in earlier] == list(earlier):
        # A library that puts its vendored packages on the path, as Ray does, copes with those that are loaded.
        installed = tuple(entry + os.sep for entry in earlier if entry.endswith("-packages"))
        new = [entry for entry in path if entry not in earlier and not entry.startswith(installed)]
        names = {name for entry in new for name in _names_in(entry, files)}
    for name in sorted(name for name in names if "." not in name and name in files):
        spec = PathFinder.find_spec(name, list(path))
        if spec and spec.origin and os.path.realpath(spec.origin) != os.path.realpath(files[name]):
            return name
    return None


def _names_in(entry: str, all_names: Iterable[str]) -> Iterable[str]:
    try:
        return [name.partition(".")[0] for name in os.listdir(entry or ".")]
    except NotADirectoryError:  # an archive
        return all_names
    except (OSError, ValueError):
        return ()
