"""Notices when a forked rank's script prepares for an import that the fork server has already done.

The script may set a variable that the library reads as it loads, put its own copy of the library first on `sys.path`,
or install another version. Each would work in a fresh process and silently do nothing in a fork. So `guard_imports`
wraps `__import__` and `putenv` until the script has imported every preloaded library, and has the rank start again
cold.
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

# The variables that native code reads as it loads. The fork server can't see those reads.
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
    files: dict[str, str]  # the file of each module, by name
    since: float  # the Unix time at which the server started


def guard_imports(
    preloaded: Preloaded, server_path: Sequence[str], on_unsafe: Callable[[str], None], on_torch: Callable[[], None]
) -> None:
    """Call `on_unsafe` with the reason, if the script prepares for the import of a preloaded library.

    The hooks go once the script has imported every preloaded library, as a fresh process is no different from then on.
    `on_torch` is called where a fresh process would import torch.
    """
    not_yet_imported, path = dict(preloaded.reads), list(server_path)
    real_import_module = importlib.import_module
    real_import, real_putenv, real_unsetenv = builtins.__import__, os.putenv, os.unsetenv

    def check_variable(key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if os.environ.get(name) == (None if value is None else os.fsdecode(value)):
            return
        for library, variables in not_yet_imported.items():
            native = _READ_NATIVELY.get(library)
            if name in variables or (native and native.fullmatch(name)):
                remove_hooks()
                on_unsafe(f"the script sets {name}, which {library} reads when it is imported")
                return

    def putenv(key: Any, value: Any) -> None:
        check_variable(key, value)
        real_putenv(key, value)

    def unsetenv(key: Any) -> None:
        check_variable(key, None)
        real_unsetenv(key)

    def check_import(name: str) -> None:
        now = [entry for entry in sys.path if isinstance(entry, str)]
        earlier, path[:] = list(path), now
        if now != earlier and (hidden := first_shadowed_library(now, earlier, preloaded.files)):
            remove_hooks()
            on_unsafe(f"the script brings its own copy of {hidden}")
        for library in [library for library in not_yet_imported if f"{name}.".startswith(f"{library}.")]:
            if library in preloaded.files and first_changed_file([preloaded.files[library]], preloaded.since):
                remove_hooks()
                on_unsafe(f"{library} was installed again after it had been preloaded")
            not_yet_imported.pop(library, None)
            not_yet_imported.pop("numpy", None)  # each of the others imports it
            if library == "torch":
                on_torch()
        if not not_yet_imported:
            remove_hooks()

    def guarded_import(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if level == 0:
            check_import(name)
        return real_import(name, globals, locals, fromlist, level)

    def import_module(name: str, package: str | None = None) -> ModuleType:
        if os.putenv is putenv:  # the script may have kept this function after `remove_hooks`
            check_import(name)
        return real_import_module(name, package)

    def remove_hooks() -> None:
        os.putenv, os.unsetenv = real_putenv, real_unsetenv
        if builtins.__import__ is guarded_import:
            builtins.__import__ = real_import
        if importlib.import_module is import_module:
            importlib.import_module = real_import_module

    os.putenv, os.unsetenv = putenv, unsetenv
    builtins.__import__, importlib.import_module = guarded_import, import_module


_NOT_LIBRARIES = ("__main__", "__mp_main__", "sitecustomize", "trainer_sidecar")


def files_of_modules() -> dict[str, str]:
    """Return the file of each loaded module, by name. This avoids `getattr`, on which a lazy module would load."""
    modules = ((name, each) for name, each in list(sys.modules.items()) if issubclass(type(each), ModuleType))
    specs = ((name, ModuleType.__getattribute__(each, "__dict__").get("__spec__")) for name, each in modules)
    return {
        name: spec.origin
        for name, spec in specs
        if spec and spec.has_location and spec.name == name and name.partition(".")[0] not in _NOT_LIBRARIES
    }


def first_changed_file(files: Iterable[str], since: float) -> str | None:
    """Return a file that was written or removed after the Unix time `since`, as by `pip install`."""
    for path in files:
        try:
            if os.stat(path).st_ctime > since:
                return path
        except NotADirectoryError:  # it is in an archive
            continue
        except OSError:
            return path
    return None


def first_shadowed_library(path: Sequence[str], earlier: Sequence[str], files: dict[str, str]) -> str | None:
    """Return a loaded library of which `path` leads to another copy. `earlier` is the last `path` checked."""
    names: Iterable[str] = files  # not iterated unless needed: in a fork, that copies a thousand pages of memory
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
