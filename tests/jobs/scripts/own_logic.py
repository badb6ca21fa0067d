"""A script that knows nothing of rtj. It waits at step 10 for SIGTERM, saves, and exits 0."""

import os
import signal
import sys
from pathlib import Path

saved = Path(f"steps-{os.environ['RANK']}")
step = int(saved.read_text()) if saved.exists() else 0


def save_and_exit(*_):
    saved.write_text(str(step))
    sys.exit(0)


signal.signal(signal.SIGTERM, save_and_exit)
while step < 100:
    step += 1
    if step == 10:
        Path(f"at-step-10-{os.environ['RANK']}").touch()
        signal.pause()
save_and_exit()
