"""How a test watches and steers a script, through the script's working folder."""

import json
import os
from pathlib import Path

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["RTJ_ATTEMPT"])


def log_event(event, **details):
    with open("log", "a") as log:
        log.write(json.dumps({"event": event, "rank": RANK, "attempt": ATTEMPT, **details}) + "\n")


def run_instruction(scope):
    """Run the code in `do-<rank>`, once."""
    if (instruction := Path(f"do-{RANK}")).exists():
        code = instruction.read_text()
        instruction.unlink()
        exec(code, scope)
