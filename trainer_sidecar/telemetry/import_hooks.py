"""Acts on a module once the script imports it. Every Python process in the pod loads this, so it must stay cheap."""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, then: Callable[[ModuleType], None]) -> None:
    """For telemetry, whose failure must not fail the import."""

    def try_to(module: ModuleType) -> None:
        try:  # noqa: SIM105 (contextlib is slow to import)
            then(module)
        except Exception:
            pass

    AfterImport(name, try_to)


class AfterImport:
    """Calls `then` with a module as soon as it has been imported, by whatever way."""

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

        # The finder stays until then: libraries look for torch without importing it.
        def execute_and_tell(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then(module)

        spec.loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec
