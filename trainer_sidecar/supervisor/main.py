"""The supervisor's entry point, called by `start.sh` with the user's command as its arguments."""

from __future__ import annotations

import asyncio
import os
import sys
from pathlib import Path

from trainer_sidecar.supervisor.layout import Layout
from trainer_sidecar.supervisor.supervisor import Supervisor


async def _supervise(command: list[str]) -> int:
    layout = Layout(library=Path(__file__).parents[2])
    layout.runtime.mkdir(exist_ok=True)
    return await Supervisor(command, dict(os.environ), layout).run_to_end()


def main() -> None:
    sys.exit(asyncio.run(_supervise(sys.argv[1:])))
