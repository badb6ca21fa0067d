"""Start-up work for the user's Python processes. It must stay cheap: `pip` in a preamble pays for it too."""

from __future__ import annotations

import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from trainer_sidecar.protocol import places

_LAUNCHER_MODULE = "torch.distributed.launcher.api"


def run() -> None:
    report_signals()
    if places.HANDOFF_ENV in os.environ:
        sys.meta_path.insert(0, _LauncherFinder())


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


class _LauncherFinder:
    """Replaces torchrun's `launch_agent` as its module is imported, whichever way torchrun was reached."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _LAUNCHER_MODULE:
            return None
        from importlib.util import find_spec

        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            from trainer_sidecar.supervisor.hooks.rtj_torchrun import take_over

            take_over(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec
