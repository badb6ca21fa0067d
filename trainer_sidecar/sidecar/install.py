"""Copies rtj's in-pod code to the volume that the trainer container shares, so that users need not rebuild an image."""

from __future__ import annotations

import shutil
from pathlib import Path

from trainer_sidecar.protocol import constants


def install(volume: Path) -> None:
    """Copy the code, then create the file that the trainer waits for. After a restart, leave the code in use alone."""
    ready = volume / constants.READY_FILE
    if ready.exists():
        return
    package = Path(__file__).parents[1]
    library = volume / constants.LIBRARY
    shutil.copytree(package, library / package.name, dirs_exist_ok=True, ignore=shutil.ignore_patterns("sidecar"))
    for path in [library, *library.rglob("*")]:  # the trainer may be any user
        path.chmod(0o755 if path.is_dir() or path.parent.name == "bin" else 0o644)
    ready.touch()
