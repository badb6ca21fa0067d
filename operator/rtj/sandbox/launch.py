"""The steps that need a fresh user namespace, and so a process without threads.

python -m rtj.sandbox.launch probe              try out what a cluster needs from the kernel
python -m rtj.sandbox.launch start FOLDER FD    leave the hub running, with the listening socket FD
python -m rtj.sandbox.launch remove PATH        delete a tree that holds the files of the sandbox's users
"""

import functools
import os
import shutil
import sys
from pathlib import Path

from rtj.sandbox import mounts, process, userns, workspace
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import INNER_PROGRAMS, INNER_SHARED, INNER_STATE, SandboxFolder
from rtj.sandbox.plan import Plan

_NAMESPACES = userns.NEW_MOUNTS | userns.NEW_NETWORK | userns.NEW_PIDS | userns.NEW_UTS | userns.NEW_IPC


def probe() -> None:
    userns.become_root()
    child = userns.fork(lambda: mounts.enter_new_root({}))
    if os.waitpid(child, 0)[1]:
        os._exit(1)


def start(folder: SandboxFolder, listener: str) -> None:
    plan = Plan.read(folder.state.plan)
    paths = {path: path for path in ["/dev", "/sys", *workspace.system_paths(), *plan.python_folders]}
    paths[str(INNER_STATE.path)] = str(folder.state.path)
    paths[str(INNER_SHARED)] = str(folder.shared)
    paths[str(INNER_PROGRAMS)] = plan.programs
    sources = {inner: os.open(outer, os.O_PATH) for inner, outer in paths.items()}
    recorded_read, recorded_write = os.pipe()

    def hub() -> None:
        # Wait to be recorded, so that `down` can find us: our change of root also hides the host's /proc from
        # the parent.
        os.close(recorded_write)
        if os.read(recorded_read, 1):
            _become_hub(sources, listener)

    with folder.process_record.open("w") as record:
        userns.become_root()
        identity = process.identity(userns.fork(hub))
        if identity is None:
            raise SandboxError("Its first process ended at once.")
        record.write(identity)
    os.write(recorded_write, b"1")


def _become_hub(sources: dict[str, int], listener: str) -> None:
    os.umask(0o022)
    log = os.open("logs/hub.log", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=sources[str(INNER_STATE.path)])
    os.dup2(log, 1)
    os.dup2(log, 2)
    mounts.enter_new_root(sources)
    debian = INNER_PROGRAMS / "debian"
    search_path = [INNER_PROGRAMS / "conda/bin", *(debian / name for name in ("usr/bin", "usr/sbin", "bin"))]
    libraries = [debian / name / f"{os.uname().machine}-linux-gnu" for name in ("usr/lib", "lib")]
    environment = {
        "PATH": ":".join(map(str, [*search_path, "/usr/bin", "/bin", "/usr/sbin", "/sbin"])),
        "LD_LIBRARY_PATH": ":".join(map(str, libraries)),
        "PYTHONPATH": workspace.python_path(),
        "HOME": "/tmp",
    }
    # catatonit reaps orphans, and ends with the hub.
    os.execvpe("catatonit", ["catatonit", "--", sys.executable, "-m", "rtj.sandbox.hub", listener], environment)


def main(arguments: list[str]) -> int:
    match arguments:
        case ["probe"]:
            return userns.run_in_namespaces(_NAMESPACES, probe)
        case ["start", folder, listener]:
            work = functools.partial(start, SandboxFolder(Path(folder)), listener)
            return userns.run_in_namespaces(_NAMESPACES, work)
        case ["remove", path]:
            return userns.run_in_namespaces(0, lambda: shutil.rmtree(path))
    raise SandboxError(__doc__)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (SandboxError, OSError) as error:
        sys.exit(str(error))
