"""The steps that enter a new user namespace. Only a process without threads can do that, so they run as a program.

python -m rtj.sandbox.launch probe              check that the kernel allows what a cluster needs
python -m rtj.sandbox.launch start FOLDER FD    start the control plane, with the listening socket FD
python -m rtj.sandbox.launch remove PATH        delete a tree that holds files of the sandbox's uids
"""

import functools
import os
import shutil
import sys
from pathlib import Path

from rtj.sandbox import images, namespaces, processes
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import INNER_PROGRAMS, INNER_SHARED, INNER_STATE, ClusterConfig, SandboxFolder

_NAMESPACES = (
    namespaces.NEW_MOUNTS | namespaces.NEW_NETWORK | namespaces.NEW_PIDS | namespaces.NEW_UTS | namespaces.NEW_IPC
)


def probe() -> None:
    namespaces.become_root()
    child = namespaces.fork(lambda: namespaces.enter_new_root({}))
    if os.waitpid(child, 0)[1]:
        os._exit(1)


def start(folder: SandboxFolder, listener: str) -> None:
    """Fork the sandbox's PID 1, record its identity in the folder, and return while it runs on."""
    config = ClusterConfig.read(folder.state.config)
    paths = {path: path for path in ["/dev", "/sys", *images.system_paths(), *config.python_folders]}
    paths[str(INNER_STATE.path)] = str(folder.state.path)
    paths[str(INNER_SHARED)] = str(folder.shared)
    paths[str(INNER_PROGRAMS)] = config.programs
    sources = {inner: os.open(outer, os.O_PATH) for inner, outer in paths.items()}
    recorded_read, recorded_write = os.pipe()

    def control_plane() -> None:
        # Wait until the parent has recorded this process for `down`. Changing the root also hides the host's /proc
        # from the parent, which needs it for that.
        os.close(recorded_write)
        if os.read(recorded_read, 1):
            _exec_control_plane(sources, listener)

    with folder.process_record.open("w") as record:
        namespaces.become_root()
        identity = processes.identity(namespaces.fork(control_plane))
        if identity is None:
            raise SandboxError("Its first process ended at once.")
        record.write(identity)
    os.write(recorded_write, b"1")


def _exec_control_plane(sources: dict[str, int], listener: str) -> None:
    """Switch to the sandbox's root file system, and replace this process with the control plane."""
    os.umask(0o022)
    log = os.open("logs/control-plane.log", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=sources[str(INNER_STATE.path)])
    os.dup2(log, 1)
    os.dup2(log, 2)
    namespaces.enter_new_root(sources)
    debian = INNER_PROGRAMS / "debian"
    search_path = [INNER_PROGRAMS / "conda/bin", *(debian / name for name in ("usr/bin", "usr/sbin", "bin"))]
    libraries = [debian / name / f"{os.uname().machine}-linux-gnu" for name in ("usr/lib", "lib")]
    environment = {
        "PATH": ":".join(map(str, [*search_path, "/usr/bin", "/bin", "/usr/sbin", "/sbin"])),
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PYTHONPATH": images.python_path(),
        "HOME": "/tmp",
    }
    # catatonit reaps orphans, and exits when the control plane does.
    os.execvpe(
        "catatonit", ["catatonit", "--", sys.executable, "-m", "rtj.sandbox.control_plane", listener], environment
    )


def main(arguments: list[str]) -> int:
    match arguments:
        case ["probe"]:
            return namespaces.run_in_namespaces(_NAMESPACES, probe)
        case ["start", folder, listener]:
            work = functools.partial(start, SandboxFolder(Path(folder)), listener)
            return namespaces.run_in_namespaces(_NAMESPACES, work)
        case ["remove", path]:
            return namespaces.run_in_namespaces(0, lambda: shutil.rmtree(path))
    raise SandboxError(__doc__)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (SandboxError, OSError) as error:
        sys.exit(str(error))
