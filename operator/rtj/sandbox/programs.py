"""Fetches the cluster's programs, once, into a cache that all of a user's sandboxes share.

Kubernetes and its tools come from conda-forge, at pinned versions. What conda-forge lacks is downloaded from the
machine's own apt sources and unpacked without root. apt checks each download against the archive's signed index.
Archives drop superseded builds, so only containerd's release series can be pinned.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import INNER_PROGRAMS
from rtj.sandbox.processes import last_lines, run

_KUBERNETES = (1, 34, 3)
_KUBERNETES_ENV = "RTJ_SANDBOX_KUBERNETES"
_OLDEST_KUBERNETES = (1, 29, 0)
# An older kube-proxy has nftables only as an alpha, and writes rules that Debian 12's nft can't load.
_OLDEST_PROXY = (1, 31, 4)
_OTHER_PINS = (
    "kubernetes-helm==4.2.0",
    "etcd==3.4.16",
    "coredns==1.8.4",
    "runc==1.4.1",
    "cni-plugins==1.3.0",
)
USER_TOOLS = ("kubectl", "helm")

# containerd 2 can no longer run without cgroups.
CONTAINERD_SERIES = ("1.6.", "1.7.")
PAUSE_PACKAGE = "catatonit"
NETWORK_PACKAGES = ("nftables", "iproute2")


def conda_pins() -> tuple[str, ...]:
    """Return the conda packages to fetch, with their exact versions."""
    return (_pin("kubernetes-server", _kubernetes()), _pin("kubernetes-client", _kubernetes()), *_OTHER_PINS)


def _kubernetes() -> tuple[int, ...]:
    if not (wanted := os.environ.get(_KUBERNETES_ENV)):
        return _KUBERNETES
    parts = re.fullmatch(r"v?([0-9]{1,3})\.([0-9]{1,3})\.([0-9]{1,3})", wanted)
    if not parts or (version := tuple(map(int, parts.groups()))) < _OLDEST_KUBERNETES:
        raise SandboxError(f"{_KUBERNETES_ENV} takes a whole version from 1.29 on, such as 1.29.4, not {wanted!r}.")
    return version


def _pin(package: str, version: tuple[int, ...]) -> str:
    return f"{package}=={'.'.join(map(str, version))}"


def cache_folder() -> Path:
    """Return a folder named after the pins and the system, so that a change to either fetches afresh."""
    wanted = (conda_pins(), CONTAINERD_SERIES, NETWORK_PACKAGES, platform.machine(), platform.libc_ver())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return cache.absolute() / "rtj" / f"programs-{hashlib.sha256(repr(wanted).encode()).hexdigest()[:12]}"


def are_fetched(folder: Path) -> bool:
    return (folder / "complete").exists()


def fetch(folder: Path, report: Callable[[str], None]) -> None:
    """Fill `folder` with the programs, unless that is done. `report` is told of each step. A failure leaves nothing."""
    if are_fetched(folder):
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (folder.parent / "programs.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if are_fetched(folder):
            return
        shutil.rmtree(folder, ignore_errors=True)
        try:
            _fetch_into(folder, report)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise


def _fetch_into(folder: Path, report: Callable[[str], None]) -> None:
    (folder / "bin").mkdir(parents=True)
    report("Fetching Kubernetes, etcd, CoreDNS, runc and Helm from conda-forge (first run only)")
    try:
        _install_conda_packages(folder / "conda", conda_pins())
        if _kubernetes() < _OLDEST_PROXY:
            _install_conda_packages(folder / "newer", [_pin("kubernetes-node", _OLDEST_PROXY)])
            (folder / "newer/bin/kube-proxy").replace(folder / "conda/bin/kube-proxy")
            shutil.rmtree(folder / "newer")
    # rattler's errors share no base class.
    except Exception as error:
        remedy = "check the network"
        if os.environ.get(_KUBERNETES_ENV):
            remedy += f", and that it has the version in {_KUBERNETES_ENV}"
        raise SandboxError(f"Could not fetch from conda-forge ({last_lines(str(error))}): {remedy}.") from error
    report("Fetching containerd, nftables and iproute2 with apt (first run only)")
    try:
        _unpack_debs(folder / "debian")
    except SandboxError as error:
        raise SandboxError(f"Could not fetch with apt ({error}): check the network and apt's sources.") from error
    for tool in USER_TOOLS:
        (folder / "bin" / tool).symlink_to(f"../conda/bin/{tool}")
    # The sandbox may run under another uid, whatever the caller's umask.
    run("chmod", "-R", "a+rX", folder)
    (folder / "complete").touch()


def _install_conda_packages(prefix: Path, pins: Sequence[str]) -> None:
    import asyncio

    import rattler

    async def install(downloads: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            pins,
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(
            records,
            prefix,
            # runc has its libraries' path written into it, and runs only inside the sandbox.
            alternative_target_prefix=INNER_PROGRAMS / "conda",
            cache_dir=downloads / "packages",
            show_progress=sys.stderr.isatty(),
        )

    with tempfile.TemporaryDirectory(dir=prefix.parent, ignore_cleanup_errors=True) as downloads:
        asyncio.run(install(Path(downloads)))


def _unpack_debs(target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        scratch = Path(name)
        try:
            _download_debs(scratch, options=[])
        except SandboxError:
            # The machine's package lists are missing or stale, and only root may update those.
            _download_debs(scratch, options=fetch_private_apt_lists(scratch))
        for package in scratch.glob("*.deb"):
            run("dpkg-deb", "--extract", package, target)


def pick_containerd(madison_output: str) -> str:
    """Return the newest usable version in the output of `apt-cache madison`, which lists the newest first."""
    versions = [line.split("|")[1].strip() for line in madison_output.splitlines() if "|" in line]
    for version in versions:
        if version.startswith(CONTAINERD_SERIES):
            return version
    raise SandboxError(f"apt offers no containerd 1.6 or 1.7 (it has {', '.join(versions) or 'none'})")


def _download_debs(folder: Path, options: Sequence[str]) -> None:
    containerd = pick_containerd(run("apt-cache", *options, "madison", "containerd"))
    simulation = run("apt-get", *options, "install", "--simulate", "--no-install-recommends", *NETWORK_PACKAGES)
    missing_libraries = re.findall(r"^Inst (lib\S+)", simulation, re.MULTILINE)
    packages = [f"containerd={containerd}", PAUSE_PACKAGE, *NETWORK_PACKAGES, *missing_libraries]
    run("apt-get", *options, "download", *packages, cwd=folder)


def fetch_private_apt_lists(folder: Path) -> list[str]:
    """Download apt's package lists into `folder`, and return the options that make apt use them."""
    (folder / "lists/partial").mkdir(parents=True)
    settings = folder / "apt.conf"
    settings.write_text(
        f'Dir::State::Lists "{folder}/lists";\nDir::Cache "{folder}";\n'
        "#clear APT::Update::Pre-Invoke;\n#clear APT::Update::Post-Invoke;\n#clear APT::Update::Post-Invoke-Success;\n"
    )
    options = ["--config-file", str(settings)]
    # One broken third-party source fails the update, though the lists that matter have arrived.
    with contextlib.suppress(SandboxError):
        run("apt-get", *options, "update")
    return options
