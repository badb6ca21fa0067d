"""Turns a fork of the fork server into a rank that behaves as a freshly started one does.

It takes the rank's output, folder, variables and arguments, reseeds the random generators, and runs the script as
`__main__`. The interpreter then exits in the usual way. The server has frozen its objects (`gc.freeze`), which would
keep some of the script's from being finalized, so `_prepare_exit` makes up for that. A restart waits for the
exit of a rank that has failed or stopped, so `ExitNotice` has the supervisor limit the last part of that exit.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import runpy
import socket
import stat
import sys
import tempfile
from collections.abc import Mapping, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

from trainer_sidecar import procfs
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import RelaunchMode, RelaunchRequest
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.bootstrap import process_groups  # noqa: F401 (preloaded for the ranks)
from trainer_sidecar.supervisor.bootstrap.import_guard import Preloaded, guard_imports
from trainer_sidecar.supervisor.bootstrap.preload import script_folder
from trainer_sidecar.supervisor.bootstrap.startup import hook_process_groups, report_signals
from trainer_sidecar.supervisor.command_line import PythonCall, parse_python
from trainer_sidecar.supervisor.messages import ProcessAttributes
from trainer_sidecar.telemetry.rank import telemetry

_BUFFERING = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)


class ExitNotice:
    """Sends `Exiting` once only finalizers and native destructors are left of a rank's exit with an error code.

    Create it before the libraries are imported. Their exit handlers, which may wait for a save, then run before it.
    """

    def __init__(self, supervisor_socket: str) -> None:
        self._supervisor_socket = supervisor_socket
        self._message: messages.Exiting | None = None
        atexit.register(self._send)

    def set_code(self, code: int) -> None:
        self._message = messages.Exiting(os.getpid(), code)

    def _send(self) -> None:
        if self._message and self._message.pid == os.getpid():
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
                connection.connect(self._supervisor_socket)
                messages.send(connection, self._message)


def become_rank(
    request: messages.ForkRank,
    fds: Sequence[int],
    server_env: Mapping[str, str],
    preloaded: Preloaded,
    exit_notice: ExitNotice,
) -> None:
    """Run the script, and return when it does. `fds` are its stdout and stderr."""
    call = parse_python(request.argv)
    assert call
    for target, fd in enumerate(fds, start=1):
        os.dup2(fd, target)
        os.close(fd)
    os.chdir(request.cwd)
    ProcessAttributes(cpus=request.cpus).apply()
    os.environ.update(request.env)
    for name in request.unset:
        os.environ.pop(name, None)
    report_signals()
    hook_process_groups()
    _set_command_line(request.argv)
    _reseed()
    tempfile.tempdir = None
    sys.argv[:] = ["-m" if call.is_module else call.target, *call.arguments]
    sys.orig_argv[:] = request.argv
    server_path = list(sys.path)
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, script_folder(call))
    pid, supervisor = os.getpid(), server_env[constants.SUPERVISOR_SOCKET_ENV]

    def restart_cold(reason: str) -> None:
        if os.getpid() != pid:
            return
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(supervisor)
            messages.send(connection, messages.NeedsColdStart(reason))
        distributed = sys.modules["torch"].distributed
        if distributed.is_initialized():  # then its peers must start again too
            messages.send_and_wait(supervisor, RelaunchRequest(RelaunchMode.COLD, f"Ranks must start cold: {reason}."))
            return
        os.chdir(request.cwd)
        kept = {name: value for name, value in server_env.items() if name not in request.unset}
        os.execvpe(request.argv[0], list(request.argv), {**kept, **request.env})

    telemetry.install_hooks()
    guard_imports(preloaded, server_path, restart_cold, telemetry.record_torch_import)
    _prepare_exit()
    _run_script(call, exit_notice)


def _run_script(call: PythonCall, exit_notice: ExitNotice) -> None:
    try:
        if call.is_module:
            runpy._run_module_as_main(call.target)  # type: ignore[attr-defined]  # what `python -m` calls
        else:
            path = os.path.abspath(call.target)
            main = vars(sys.modules["__main__"])
            main.update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            with open(path, "rb") as file:
                code = compile(file.read(), path, "exec", dont_inherit=True)
            exec(code, main)
    except SystemExit as stop:
        if stop.code:
            exit_code = stop.code % 256 if isinstance(stop.code, int) else 1
            telemetry.record_failure(exit_code)
            exit_notice.set_code(exit_code)
        raise
    except Exception as error:
        exit_notice.set_code(1)
        frames = _without_bootstrap_frames(error.__traceback__)
        telemetry.record_failure(1, error.with_traceback(frames))
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def _without_bootstrap_frames(frames: TracebackType | None) -> TracebackType | None:
    kept = []
    while frames:
        if frames.tb_frame.f_globals.get("__package__") != __package__:
            kept.append(frames)
        frames = frames.tb_next
    for each in reversed(kept):
        each.tb_next, frames = frames, each
    return frames


def _reseed() -> None:
    """Give torch and numpy fresh seeds. Python reseeds `random` in a child by itself."""
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _set_command_line(argv: Sequence[str]) -> None:
    """Overwrite the server's arguments in memory, so that `ps` and /proc show the rank's."""
    if (own := procfs.read_stat()) is None:
        return
    start, end = own.argv_addresses
    with contextlib.suppress(OSError), open("/proc/self/mem", "r+b", 0) as memory:
        memory.seek(start)
        memory.write(b"\0".join(map(os.fsencode, argv))[: end - start - 1].ljust(end - start, b"\0"))


def _prepare_exit() -> None:
    """Call this before the script runs, so that the script's own exit handlers come first."""
    atexit.register(_flush_files)
    _renew_main()


def _renew_main() -> None:
    """Replace `__main__`. The server's is frozen, so the collector would not finalize the script's globals in order."""
    frozen, main = sys.modules["__main__"], ModuleType("__main__")
    vars(main).update(vars(frozen))
    for name in [name for name, module in sys.modules.items() if module is frozen]:
        del sys.modules[name]  # modules are torn down from the newest to the oldest
        sys.modules[name] = main


def _flush_files() -> None:
    """Flush the script's open files. One that a frozen object can reach, as through a hook, is never finalized."""
    files: list[Any] = [each for each in gc.get_objects() if type(each) in _BUFFERING]
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable() and stat.S_ISREG(os.fstat(file.fileno()).st_mode):  # a pipe might block
                file.flush()
