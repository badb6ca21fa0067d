"""Creates the sandbox's user namespace and its root file system.

The namespace's root user has no privilege on the host. It is the caller's own uid, or an unused uid if the caller is
root.

The root file system is a tmpfs into which only what the cluster needs is mounted. A folder that the host keeps under a
private home directory is therefore reachable for every uid inside.
"""

import contextlib
import ctypes
import os
import pwd
import secrets
import stat
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import ETC_FILES, usr_links
from rtj.sandbox.layout import MAX_WORKERS, Machine
from rtj.sandbox.processes import run

NEW_MOUNTS, NEW_UTS, NEW_IPC, NEW_PIDS, NEW_NETWORK = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
_NEW_USERS = 0x10000000
ID_COUNT = 65536
# The ids of a sandbox that root starts. Root needs no grant, and neither useradd nor systemd hands out ids this high.
_SPARE_IDS = 1_900_000_000

libc = ctypes.CDLL(None, use_errno=True)

_BIND, _RECURSIVE, _PRIVATE, _SHARED = 0x1000, 0x4000, 0x40000, 0x100000
_NO_SUID_DEV_EXEC = 0x2 | 0x4 | 0x8
_DETACH = 0x2
_PIVOT_ROOT_SYSCALL = {"x86_64": 155, "aarch64": 41}


def check_errno(result: int, action: str) -> None:
    """Raise with errno's text if a libc call returned a `result` other than 0."""
    if result:
        raise SandboxError(f"Could not {action}: {os.strerror(ctypes.get_errno())}.")


def find_grant(table: str, user: str, uid: int) -> int | None:
    """Return the first id of a large enough range that /etc/subuid or /etc/subgid grants to the user."""
    for line in table.splitlines():
        match line.strip().split(":"):
            case [owner, first, count] if owner in (user, str(uid)) and first.isdigit() and count.isdigit():
                if int(first) > 0 and int(count) >= ID_COUNT:
                    return int(first)
    return None


def granted_ids(kind: str) -> int | None:
    """Return the first id of the caller's subordinate range, or None. `kind` is "uid" or "gid"."""
    with contextlib.suppress(OSError, KeyError):
        return find_grant(Path(f"/etc/sub{kind}").read_text(), pwd.getpwuid(os.geteuid()).pw_name, os.geteuid())
    return None


def chown_to_sandbox_root(*paths: Path) -> None:
    """Give files to the sandbox's root user. A caller other than root is that user already."""
    if os.geteuid() == 0:
        for path in paths:
            os.chown(path, _SPARE_IDS, _SPARE_IDS, follow_symlinks=False)


def run_in_namespaces(flags: int, work: Callable[[], None]) -> int:
    """Run `work` in a child with a new user namespace, and return its exit code. The caller must have no threads.

    The child still has the caller's ids, and so can reach the caller's files, until it calls `become_root`.
    """
    entered_read, entered_write = os.pipe()
    mapped_read, mapped_write = os.pipe()

    def enter() -> None:
        os.close(mapped_write)
        check_errno(libc.unshare(_NEW_USERS | flags), "create a user namespace")
        os.write(entered_write, b"1")
        if os.read(mapped_read, 1):
            work()

    child = fork(enter)
    os.close(entered_write)
    if os.read(entered_read, 1):
        _map_ids(child)
        os.write(mapped_write, b"1")
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fork(work: Callable[[], None]) -> int:
    """Run `work` in a child, which reports a failure on stderr. Return the child's pid."""
    if child := os.fork():
        return child
    try:
        work()
    except BaseException as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def become_root() -> None:
    """Take the uid and gid 0 of the current user namespace."""
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)


def refuse_host_root() -> None:
    """Raise if this process is the host's root, as which a kubelet would rewrite the host's sysctls and cgroups."""
    if os.stat("/proc/sys/kernel/panic").st_uid == os.geteuid():
        raise SandboxError("This program must not run as the host's root: start it with `rtj sandbox up`.")


def _map_ids(pid: int) -> None:
    for kind, own_id in (("uid", os.geteuid()), ("gid", os.getegid())):
        if os.geteuid() == 0:
            Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {_SPARE_IDS} {ID_COUNT}")
        else:
            run(f"new{kind}map", *map(str, (pid, 0, own_id, 1, 1, granted_ids(kind), ID_COUNT)))


def bind(source: str | Path, target: Path) -> None:
    """Bind-mount `source` at `target`, which is created if need be."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(os.stat(source).st_mode):
        target.mkdir(exist_ok=True)
    elif not target.exists():
        target.touch()
    _mount(source, target, "", _BIND | _RECURSIVE)


def mount_tmpfs(target: Path) -> None:
    _mount("tmpfs", target, "tmpfs", 0, "mode=755")


def share_mounts() -> None:
    """Give every mount shared propagation."""
    _mount("", Path("/"), "", _SHARED | _RECURSIVE)


def enter_new_root(sources: Mapping[str, int]) -> None:
    """Switch to a new root file system in memory. `sources` maps each path in it to an open file to show there."""
    _mount("", Path("/"), "", _PRIVATE | _RECURSIVE)
    # Any mount point would do: the tmpfs hides it only in this namespace, and the sources are open already.
    root = Path("/tmp")
    mount_tmpfs(root)
    for folder in ("etc", "proc", "run", "tmp", "var/lib", "var/log"):
        (root / folder).mkdir(parents=True)
    (root / "var/run").symlink_to("/run")
    for link, target in usr_links().items():
        (root / link.lstrip("/")).symlink_to(target)
    own_files = {"etc/hosts": _hosts(), "etc/resolv.conf": b"", "etc/machine-id": _machine_id()}
    for name, content in (ETC_FILES | own_files).items():
        (root / name).write_bytes(content)
    for path, descriptor in sources.items():
        source, inside = Path(f"/proc/self/fd/{descriptor}"), root / path.lstrip("/")
        if Path(path).parent == Path("/etc") and source.is_file():
            inside.write_bytes(source.read_bytes())  # apt replaces ld.so.cache, and a deleted file can't be mounted
        else:
            bind(source, inside)
    _mount("proc", root / "proc", "proc", _NO_SUID_DEV_EXEC)
    os.chdir(root)
    check_errno(libc.syscall(_PIVOT_ROOT_SYSCALL[os.uname().machine], b".", b"."), "switch to the sandbox's root")
    check_errno(libc.umount2(b".", _DETACH), "leave the host's root")
    os.chdir("/")


def _hosts() -> bytes:
    """Return /etc/hosts. A hostNetwork pod must resolve its node's name, or gloo offers its peers 127.0.0.1."""
    machines = map(Machine, range(MAX_WORKERS + 1))
    return ("127.0.0.1 localhost\n" + "".join(f"{machine.address} {machine.name}\n" for machine in machines)).encode()


def _machine_id() -> bytes:
    return secrets.token_hex(16).encode()


def _mount(source: str | Path, target: Path, kind: str, flags: int, options: str = "") -> None:
    result = libc.mount(os.fsencode(source), os.fsencode(target), kind.encode(), flags, options.encode())
    check_errno(result, f"mount {target}")
