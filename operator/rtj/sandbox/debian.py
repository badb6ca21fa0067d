"""The programs that conda-forge lacks, unpacked from the machine's own apt sources without root.

apt checks each download against the archive's signed index. Archives drop superseded builds, so only containerd's
release series can be pinned.
"""

import contextlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rtj.sandbox.commands import run
from rtj.sandbox.errors import SandboxError

# containerd 2 can no longer run without cgroups.
CONTAINERD_SERIES = ("1.6.", "1.7.")
PAUSE_PACKAGE = "catatonit"
NETWORK_PACKAGES = ("nftables", "iproute2")


def unpack_packages(target: Path) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as name:
        scratch = Path(name)
        try:
            _download(scratch, options=[])
        except SandboxError:
            # The machine's package lists are missing or stale, and only root may update those.
            _download(scratch, options=_fetch_private_lists(scratch))
        for package in scratch.glob("*.deb"):
            run("dpkg-deb", "--extract", package, target)


def pick_containerd(madison_output: str) -> str:
    """Return the newest usable version. apt-cache lists the newest first."""
    versions = [line.split("|")[1].strip() for line in madison_output.splitlines() if "|" in line]
    for version in versions:
        if version.startswith(CONTAINERD_SERIES):
            return version
    raise SandboxError(f"apt offers no containerd 1.6 or 1.7 (it has {', '.join(versions) or 'none'})")


def _download(folder: Path, options: Sequence[str]) -> None:
    containerd = pick_containerd(run("apt-cache", *options, "madison", "containerd"))
    rehearsal = run("apt-get", *options, "install", "--simulate", "--no-install-recommends", *NETWORK_PACKAGES)
    missing_libraries = re.findall(r"^Inst (lib\S+)", rehearsal, re.MULTILINE)
    packages = [f"containerd={containerd}", PAUSE_PACKAGE, *NETWORK_PACKAGES, *missing_libraries]
    run("apt-get", *options, "download", *packages, cwd=folder)


def _fetch_private_lists(folder: Path) -> list[str]:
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
