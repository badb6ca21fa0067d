"""Installs rtj's hooks as one of the user's Python processes starts. Its variables say which hooks it needs.

Every Python process pays for this, even a `pip install` before torchrun. So it imports next to nothing, and each hook
is loaded only when the script imports the part of torch that the hook is for.
"""

from __future__ import annotations

import os
import sys
from types import ModuleType

from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry.import_hooks import AfterImport, after_import

_LAUNCHER_MODULE = "torch.distributed.launcher.api"

_set_by_telemetry: set[str] = set()  # the names of the variables that it has added to this process
_are_hooks_installed = False


def install_hooks() -> None:
    """A second call does nothing. It comes when the user's sitecustomize imports the next one, as tracing agents do."""
    global _are_hooks_installed
    if _are_hooks_installed:
        return
    _are_hooks_installed = True
    report_signals()
    hook_process_groups()
    if constants.HANDOFF_ENV in os.environ:
        AfterImport(_LAUNCHER_MODULE, _take_over_torchrun)
    if constants.TELEMETRY_FILE_ENV in os.environ:
        AfterImport("torch", _install_telemetry)
    if constants.SUPERVISOR_SOCKET_ENV in os.environ:
        after_import("torch.utils.file_baton", _hook_build_locks)


def hand_off_if_torchrun() -> None:
    """Call this last, since it exits the process if that is a common call of torchrun."""
    if constants.HANDOFF_ENV in os.environ and any(word.endswith(("torchrun", ".run")) for word in sys.orig_argv):
        from trainer_sidecar.supervisor.bootstrap.torchrun import hand_off_before_importing_torch

        hand_off_before_importing_torch()


def hook_process_groups() -> None:
    if constants.STORE_PORT_ENV in os.environ:
        from trainer_sidecar.supervisor.bootstrap import process_groups

        process_groups.install()


def report_signals() -> None:
    """Have Python write this rank's signals to the supervisor's `SignalPipe`. Its child processes do not."""
    path = os.environ.pop(constants.SIGNAL_PIPE_ENV, None)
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
    from trainer_sidecar.supervisor.bootstrap.torchrun import take_over

    take_over(launcher_api, _set_by_telemetry)


def _hook_build_locks(file_baton: ModuleType) -> None:
    from trainer_sidecar.supervisor.bootstrap import build_locks

    build_locks.install(os.path.dirname(os.environ[constants.SUPERVISOR_SOCKET_ENV]))


def _install_telemetry(torch: ModuleType) -> None:
    try:
        from trainer_sidecar.telemetry.rank import telemetry
    except Exception:  # as when the script's own modules hide the standard library's
        return
    before = set(os.environ)
    telemetry.install_hooks()
    _set_by_telemetry.update(os.environ.keys() - before)
    telemetry.record_torch_import()
