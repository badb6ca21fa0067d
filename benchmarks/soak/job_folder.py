"""Reads what a job's ranks did from its folder on the shared volume, without relying on rtj's own account."""

import contextlib
import json
import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.soak.checks import Commit, Resume
from trainer_sidecar.checkpoint import newest_checkpoint
from trainer_sidecar.checkpoint.commit import CheckpointId

_HEARTBEAT_SECONDS = 1.0


class Victim(NamedTuple):
    folder: Path
    pod: str
    node: str


def training_now(shared: Path) -> list[Victim]:
    """Return the pods whose rank has just begun a step."""
    found = []
    with contextlib.suppress(FileNotFoundError):  # a finished job's folder is being removed
        for heartbeat in sorted(shared.glob("*/heartbeat@*")):
            if time.time() - heartbeat.stat().st_mtime < _HEARTBEAT_SECONDS:
                _, pod, node = heartbeat.name.split("@")
                found.append(Victim(heartbeat.parent, pod, node))
    return found


class JobFolder:
    def __init__(self, folder: Path) -> None:
        self.folder, self._checkpoints = folder, folder / "checkpoints"
        self.commits: set[Commit] = set()
        self.claims: dict[int, float] = {}
        folder.mkdir()
        shutil.copyfile(Path(__file__).with_name("train.py"), folder / "train.py")

    def scan(self) -> None:
        """Record the checkpoints' commits and fencing claims before they are pruned."""
        with contextlib.suppress(FileNotFoundError):
            for path in self._checkpoints.glob("epochs/*.claim"):
                self.claims.setdefault(int(path.stem), path.stat().st_mtime)
            for path in self._checkpoints.glob("*/manifest.json"):
                if (found := CheckpointId.parse(path.parent.name)) and _is_whole(path):
                    self.commits.add(Commit(path.stat().st_mtime, found.fencing_token, found.step))

    @property
    def saved_step(self) -> int:
        return max((commit.step for commit in self.commits), default=0)

    def intact_step(self) -> int | None:
        try:
            found = CheckpointId.parse(newest_checkpoint(self._checkpoints).name)
        except FileNotFoundError:
            return None
        return found.step if found else None

    def resumes(self) -> list[Resume]:
        return [Resume(entry["began"], entry["step"]) for entry in self._notes("resumed") if entry["rank"] == 0]

    def sizes(self) -> set[int]:
        return {entry["size"] for entry in self._notes("resumed")}

    def weights(self) -> list[list[float]]:
        return [entry["weights"] for entry in self._notes("trained")]

    def _notes(self, event: str) -> list[Any]:
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]


def _is_whole(manifest: Path) -> bool:
    """A rank may be killed while it writes the manifest, which is then no commit."""
    try:
        json.loads(manifest.read_bytes())
    except ValueError:
        return False
    return True
