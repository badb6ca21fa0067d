"""Runs the GPU benchmarks, prints their figures and records them in `benchmarks/results`."""

import argparse
import json

from benchmarks import gpu
from benchmarks.gpu import overhead, restarts
from benchmarks.gpu.jobs import ENV
from benchmarks.gpu.results import record

_VARIANTS = {
    "ddp": ["--parallel", "ddp"],
    "fsdp2": ["--parallel", "fsdp2"],
    "ddp-compiled": ["--parallel", "ddp", "--compile"],
    "fsdp2-compiled": ["--parallel", "fsdp2", "--compile"],
}
_LONG_STEPS = ["--batch", "16", "--passes", "4"]


def main() -> None:
    parser = argparse.ArgumentParser(description=gpu.__doc__)
    parser.add_argument("--only", choices=["restarts", "overhead"])
    parser.add_argument(
        "--variants", nargs="+", choices=_VARIANTS, default=["ddp", "fsdp2-compiled"], help="to restart"
    )
    parser.add_argument("--kills", type=int, default=2, help="of each variant, under each launcher")
    parser.add_argument("--steps", type=int, default=110, help="of each run without faults")
    parser.add_argument("--pairs", type=int, default=2, help="of such runs")
    arguments = parser.parse_args()

    def publish(name: str, settings: dict[str, object], figures: object) -> None:
        print(name, json.dumps(figures), flush=True)
        record(name, {**settings, "environment": ENV}, figures)

    if arguments.only != "overhead":
        figures = {}
        for name in arguments.variants:
            figures[name] = restarts.compare(_VARIANTS[name], arguments.kills)
            publish("gpu-restarts", {"ranks": restarts.RANKS, "kills": arguments.kills}, figures)
    if arguments.only != "restarts":
        figures = overhead.compare(_LONG_STEPS, arguments.steps, arguments.pairs)
        publish("gpu-overhead", {"ranks": 1, "script": _LONG_STEPS, "steps": arguments.steps}, figures)


main()
