"""Checks that this machine can run a sandbox, before anything is fetched or started."""

import importlib.util
import os
import platform
import re
import shutil
import stat
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rtj.sandbox import namespaces, programs
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import ARCHITECTURES
from rtj.sandbox.processes import run

# The first kernel that mounts overlay file systems in a user namespace.
_OLDEST_KERNEL = (5, 11)
_PACKAGE_OF = {"openssl": "openssl", "unshare": "util-linux", "nsenter": "util-linux", "mount": "mount"}
_ID_MAPPERS = {"newuidmap": "uidmap", "newgidmap": "uidmap"}
# For each sysctl: the value that forbids user namespaces, and one that allows them.
_NAMESPACE_SWITCHES = {
    "user.max_user_namespaces": ("0", "15000"),
    "kernel.unprivileged_userns_clone": ("0", "1"),
    "kernel.apparmor_restrict_unprivileged_userns": ("1", "0"),
}


def require_capable_machine(cache: Path, python_folders: Sequence[str]) -> None:
    """Raise one `SandboxError` that lists everything that is missing, each with its remedy."""
    if sys.platform != "linux" or platform.machine() not in ARCHITECTURES:
        raise SandboxError(
            "The sandbox needs Linux on x86-64 or Arm64: use a Linux VM, or the chart on a kind cluster."
        )
    namespace_needs = [*_missing_programs(), *_missing_id_ranges()]
    missing = [
        *_old_kernel(),
        *namespace_needs,
        *_refused_namespaces(can_probe=not namespace_needs),
        *([] if programs.are_fetched(cache) else _missing_fetchers()),
        *_private_folders(python_folders),
    ]
    if missing:
        raise SandboxError("\n  - ".join(["This machine can't run the sandbox yet. It needs:", *missing]))


def _old_kernel() -> Iterator[str]:
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < _OLDEST_KERNEL:
        yield f"Linux 5.11 or newer, not {platform.release()}: upgrade the kernel"


def _missing_programs() -> Iterator[str]:
    needed = _PACKAGE_OF if os.geteuid() == 0 else _PACKAGE_OF | _ID_MAPPERS
    if absent := [program for program in needed if not shutil.which(program)]:
        yield f"{', '.join(absent)}: sudo apt-get install {' '.join(sorted({needed[name] for name in absent}))}"


def _missing_id_ranges() -> Iterator[str]:
    if os.geteuid() != 0 and None in (namespaces.granted_ids("uid"), namespaces.granted_ids("gid")):
        yield (
            f"{namespaces.ID_COUNT} subordinate ids in /etc/subuid and /etc/subgid: "
            "sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 $USER"
        )


def _refused_namespaces(can_probe: bool) -> Iterator[str]:
    remedies = []
    for name, (forbidding, allowing) in _NAMESPACE_SWITCHES.items():
        switch = Path("/proc/sys", *name.split("."))
        if switch.exists() and switch.read_text().strip() == forbidding:
            remedies.append(f"sudo sysctl {name}={allowing}")
    if can_probe:
        try:
            run(sys.executable, "-P", "-m", "rtj.sandbox.launch", "probe")
        except SandboxError as error:
            remedy = "; ".join(remedies) or "run it on a VM or a real machine, since most containers forbid them"
            yield f"user namespaces ({error}): {remedy}"
    elif remedies:
        yield f"user namespaces: {'; '.join(remedies)}"


def _missing_fetchers() -> Iterator[str]:
    if importlib.util.find_spec("rattler") is None:
        yield "py-rattler, to fetch Kubernetes: pip install py-rattler"
    if not all(map(shutil.which, ("apt-get", "apt-cache", "dpkg-deb"))):
        yield "apt, to fetch containerd: use Debian or Ubuntu, in a VM if need be"


def _private_folders(python_folders: Sequence[str]) -> Iterator[str]:
    if private := [folder for folder in python_folders if not os.stat(folder).st_mode & stat.S_IROTH]:
        yield f"a Python environment that pods of any user can read: chmod -R a+rX {' '.join(private)}"
