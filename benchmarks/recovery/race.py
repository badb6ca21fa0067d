"""Kills ranks of one way, and times the recoveries by the script's own marks."""

import secrets
import shutil
import time
from pathlib import Path

from benchmarks.recovery.ways import PODS, Way
from rtj.sandbox import Sandbox

PARTS = ("started", "imported", "joined", "built", "restored", "stepped")
_PATIENCE_SECONDS = 120

Recovery = dict[str, float]  # seconds from the kill until the last rank had done each part


def race(sandbox: Sandbox, way: Way, kills: int, start_seconds: float) -> list[Recovery]:
    """Return the recoveries. There are fewer than `kills` if the way gave out."""
    run = f"{way.name.replace('_', '-')}-{secrets.token_hex(2)}"
    folder = sandbox.shared / run
    folder.mkdir()
    shutil.copyfile(Path(__file__).with_name("train.py"), folder / "train.py")
    way.prepare(sandbox)
    way.start(sandbox, run, start_seconds)
    recoveries: list[Recovery] = []
    try:
        _wait_for(folder, "settled", PODS, since=0)
        while len(recoveries) < kills:
            asked = time.time()
            (folder / f"kill-{(len(recoveries) + 1) % PODS}").touch()
            killed = _wait_for(folder, "killed", 1, since=asked)
            way.after_kill(sandbox, run, start_seconds)
            _wait_for(folder, "settled", PODS, since=killed)
            recoveries.append({part: max(_times(folder, part, since=killed)) - killed for part in PARTS})
    except TimeoutError:
        pass
    finally:
        way.stop(sandbox, run)
    return recoveries


def _times(folder: Path, event: str, since: float) -> list[float]:
    marks = folder / "marks"
    lines = [line.split() for line in marks.read_text().split("\n")[:-1]] if marks.exists() else []
    return [float(moment) for moment, _, name in lines if name == event and float(moment) > since]


def _wait_for(folder: Path, event: str, count: int, since: float) -> float:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while len(times := _times(folder, event, since)) < count:
        if time.monotonic() > deadline:
            raise TimeoutError(event)
        time.sleep(0.05)
    return max(times)
