"""Runs a callback once the script has imported a module, without importing that module here.

Every Python process in the pod loads this file, so it imports next to nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """Like `AfterImport`, but an error in `then` is ignored, so that it can't fail the script's import."""

    def call_and_ignore_errors(module: ModuleType) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            then(module)
        except Exception:
            pass

    AfterImport(name, call_and_ignore_errors)


class AfterImport:
    """A finder on `sys.meta_path` that calls `then` with the module `name`: now, or as soon as it is imported."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._then = then
        self._is_finding = False
        if name in sys.modules:
            then(sys.modules[name])
        else:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        from importlib.util import find_spec

        self._is_finding = True
        try:
            spec = find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        # The finder stays until the module has run, because libraries look for torch without importing it.
        def execute_and_call_back(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec
