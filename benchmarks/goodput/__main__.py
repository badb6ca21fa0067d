"""Runs the benchmark, and prints its tables in Markdown."""

import argparse
import os
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks.goodput import chart, overhead
from benchmarks.goodput.schedules import SCHEDULES, Outcome, run_schedule
from benchmarks.goodput.ways import CHART_VALUES, CONTENDERS, NODES
from benchmarks.sandboxes import given_or_temporary
from benchmarks.tables import markdown
from rtj.sandbox import Sandbox

# Width, layers and batch size. The large model has ten times the parameters, and steps of about the same length.
# With four times its batch, the small model's steps are long enough for frequent snapshots in the default budget.
MODELS = {"small": "64 2 64", "large": "192 3 8", "small-long": "64 2 256"}


def table(outcomes: Mapping[str, Outcome]) -> str:
    kinds = list(dict.fromkeys(loss.kind for outcome in outcomes.values() for loss in outcome.result.losses))
    rows = []
    for name, ((goodput, step_seconds, losses), rescues, _) in outcomes.items():
        means = {kind: statistics.fmean(loss.seconds for loss in losses if loss.kind == kind) for kind in kinds}
        each = [f"{seconds:.1f} s" + (" (gave out)" if kind in rescues else "") for kind, seconds in means.items()]
        total, again = sum(loss.seconds for loss in losses), ", ".join(str(loss.steps) for loss in losses)
        rows.append([name, f"{goodput:.1%}", f"{step_seconds:.3f} s", f"{total:.1f} s", *each, again])
    return markdown(["Way", "Goodput", "Step", "Lost in all", *(f"A {k}" for k in kinds), "Steps done again"], rows)


def compare_ways(sandbox: Sandbox, schedule: str, options: argparse.Namespace) -> str:
    outcomes = {}
    for name in options.ways:
        print(f"{name}: {schedule}", file=sys.stderr)
        way, script, arguments = CONTENDERS[name]
        script = f"../goodput/scripts/{script} {MODELS[options.model]} {arguments}"
        outcomes[name] = run_schedule(sandbox, way, script, SCHEDULES[schedule], options.seed, options.apart)
        print(f"  {outcomes[name]}", file=sys.stderr)
    if options.charts:
        title = f"{len(SCHEDULES[schedule])} faults, {options.apart:g} s apart, on {os.cpu_count()} CPU cores"
        results = {name: outcome.result for name, outcome in outcomes.items()}
        chart.draw(results, title, options.charts / f"goodput-{schedule}.png")
    return table(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.goodput", description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--schedules", nargs="+", choices=[*SCHEDULES, "calm"], default=[*SCHEDULES, "calm"])
    parser.add_argument("--model", choices=MODELS, default="small")
    parser.add_argument("--seed", type=int, default=1, help="for the victims, and each fault's moment")
    parser.add_argument("--apart", type=float, default=60.0, help="seconds from one fault to the next")
    parser.add_argument("--charts", type=Path, help="a folder to draw them in")
    parser.add_argument("--sandbox", help=f"the folder of a running sandbox with {NODES} nodes and {CHART_VALUES}")
    options = parser.parse_args()

    with given_or_temporary(options.sandbox, nodes=NODES, values=CHART_VALUES) as sandbox:
        for name in options.schedules:
            text = (
                overhead.compare(sandbox, MODELS[options.model])
                if name == "calm"
                else compare_ways(sandbox, name, options)
            )
            print(f"\n{name}, with the {options.model} model on {os.cpu_count()} cores:\n\n{text}", flush=True)


if __name__ == "__main__":
    main()
