"""Creating and clearing the sandbox's folder on the host."""

import contextlib
import fcntl
import json
import os
import shutil
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

from rtj.sandbox import settings, userns
from rtj.sandbox.commands import run
from rtj.sandbox.credentials import write_credentials
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import SandboxFolder
from rtj.sandbox.plan import Plan

# The kernel's form of the default ACL u::rwx,g::rwx,o::rwx. It overrides the umask of whoever creates a file.
_OPEN_TO_ALL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, 0o7, -1) for tag in (0x01, 0x04, 0x20))


def default_path() -> Path:
    states = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return Path(os.environ.get("RTJ_SANDBOX_DIR") or states / "rtj/sandbox")


def claim(folder: SandboxFolder) -> None:
    """Mark the folder as a sandbox's. `down` deletes things in it, so it must hold nobody else's files."""
    folder.path.mkdir(parents=True, exist_ok=True)
    if not folder.marker.exists() and any(folder.path.iterdir()):
        raise SandboxError(f"{folder.path} holds other files: set RTJ_SANDBOX_DIR to a new or empty folder.")
    folder.path.chmod(0o700)
    folder.marker.touch()


@contextlib.contextmanager
def locked(folder: SandboxFolder) -> Iterator[None]:
    with folder.marker.open() as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SandboxError(f"The sandbox in {folder.path} is being started or stopped: wait for that.") from None
        yield


def populate(folder: SandboxFolder, plan: Plan) -> None:
    state = folder.state
    for path in (state.path, state.logs, state.images):
        path.mkdir()
    plan.write(state.plan)
    write_credentials(state.pki, plan.token)
    kubeconfig = settings.kubeconfig(f"https://127.0.0.1:{plan.port}", state.pki / "ca.crt", plan.token)
    folder.kubeconfig.touch(mode=0o600)
    folder.kubeconfig.write_text(json.dumps(kubeconfig))
    userns.hand_over(state.path, *state.path.rglob("*"))
    folder.shared.mkdir(exist_ok=True)
    folder.shared.chmod(0o777)
    # Without ACLs the folder itself is still open to all, and only what is made in it follows the maker's umask.
    with contextlib.suppress(OSError):
        os.setxattr(folder.shared, "system.posix_acl_default", _OPEN_TO_ALL)


def clear(folder: SandboxFolder, purge: bool) -> None:
    """Remove all but the shared data, and that too if it is empty or `purge` is set."""
    remove_tree(folder.state.path)
    if purge or not (folder.shared.exists() and any(folder.shared.iterdir())):
        remove_tree(folder.shared)
        folder.marker.unlink()
        with contextlib.suppress(OSError):
            folder.path.rmdir()


def remove_tree(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        # What is left belongs to the pods' users, over whom an ordinary caller has power only in a user namespace.
        run(sys.executable, "-P", "-m", "rtj.sandbox.launch", "remove", path)
