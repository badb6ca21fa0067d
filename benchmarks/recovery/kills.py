"""Kills ranks of one way, and times the recoveries by the script's own marks."""

import contextlib

from benchmarks.recovery.ways import PODS, Way
from rtj.sandbox import Sandbox

PARTS = ("started", "imported", "joined", "built", "restored", "stepped")

Recovery = dict[str, float]  # seconds from the kill until the last rank had done each part


def time_recoveries(sandbox: Sandbox, way: Way, kills: int, start_seconds: float) -> list[Recovery]:
    """Return one `Recovery` for each kill, or fewer if the way stops recovering."""
    recoveries: list[Recovery] = []
    # Launchers end the survivors with SIGTERM, and a handler for it would slow them down.
    with contextlib.suppress(TimeoutError), way.running(sandbox, f"train.py {start_seconds} 1s SIGUSR1") as run:
        run.wait_for("settled", PODS, since=0)
        while len(recoveries) < kills:
            killed = run.instruct("kill", (len(recoveries) + 1) % PODS)
            way.after_kill(run)
            run.wait_for("settled", PODS, since=killed)
            recoveries.append({part: max(run.times(part, since=killed)) - killed for part in PARTS})
    return recoveries
