"""Start-up work for the user's Python processes. It must stay cheap: `pip` in a preamble pays for it too."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType

from trainer_sidecar.protocol import places

_LAUNCHER_MODULE = "torch.distributed.launcher.api"


def run() -> None:
    report_signals()
    if places.HANDOFF_ENV in os.environ:
        _AfterImport(_LAUNCHER_MODULE, _take_over_torchrun)
    if places.PULSE_ENV in os.environ:
        _AfterImport("torch", _watch_torch)


def report_signals() -> None:
    """Let the supervisor see the signals that this rank handles. Processes below it are not ranks."""
    path = os.environ.pop(places.SIGNAL_PIPE_ENV, None)
    if path is None:
        return
    import signal

    try:
        pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    except OSError:
        return
    signal.set_wakeup_fd(pipe, warn_on_full_buffer=False)
    os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


def _take_over_torchrun(launcher_api: ModuleType) -> None:
    from trainer_sidecar.supervisor.hooks.rtj_torchrun import take_over

    take_over(launcher_api)


def _watch_torch(torch: ModuleType) -> None:
    try:
        from trainer_sidecar.vitals.probe import probe
    except Exception:  # as when the script's own modules hide the standard library's
        return
    probe.watch_torch()
    probe.note_import()


class _AfterImport:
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
