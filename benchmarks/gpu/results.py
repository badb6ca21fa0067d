"""Writes a run on a GPU to `benchmarks/results`."""

import json
import os
import platform
import subprocess
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

FOLDER = Path(__file__).parents[1] / "results"


def record(name: str, settings: object, figures: object) -> None:
    """RTJ_COMMIT names the commit in a copy of the tree that is no git checkout."""
    if not torch.cuda.device_count():
        return
    device, driver = _output("nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader").split(
        ", "
    )
    result = {
        "commit": os.environ.get("RTJ_COMMIT") or _output("git", "rev-parse", "--short", "HEAD"),
        "date": datetime.now(UTC).date().isoformat(),
        "device": device,
        "cores": len(os.sched_getaffinity(0)),
        "versions": {
            "python": platform.python_version(),
            "driver": driver,
            "cuda": torch.version.cuda,
            "nccl": ".".join(map(str, torch.cuda.nccl.version())),
            **{package: metadata.version(package) for package in ("torch", "transformers", "lightning")},
        },
        "settings": settings,
        "figures": figures,
    }
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(result, indent=2) + "\n")


def _output(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
