"""Runs the benchmark, and prints its tables in Markdown."""

import argparse
import os
import statistics
import sys
import tempfile

from benchmarks.recovery.race import PARTS, Recovery, race
from benchmarks.recovery.ways import WAYS
from rtj.sandbox import Sandbox


def table(results: dict[str, list[Recovery]], kills: int) -> str:
    totals = {name: [recovery["stepped"] for recovery in recoveries] for name, recoveries in results.items()}
    ours = statistics.median(totals["rtj"]) if totals.get("rtj") else None
    rows = ["| Way | Recovered | Median | Range | Against rtj |", "|---|---|---|---|---|"]
    for name, seconds in totals.items():
        cells = ["", "", ""]
        if seconds:
            median = statistics.median(seconds)
            ratio = f"{median / ours:.1f}x" if ours else ""
            cells = [f"{median:.2f} s", f"{min(seconds):.2f} to {max(seconds):.2f} s", ratio]
        rows.append(f"| {name} | {len(seconds)} of {kills} | {' | '.join(cells)} |")
    return "\n".join(rows)


def profile(results: dict[str, list[Recovery]]) -> str:
    rows = [f"| Median seconds until all ranks had | {' | '.join(PARTS)} |", "|---" * (len(PARTS) + 1) + "|"]
    for name, recoveries in results.items():
        if recoveries:
            medians = (statistics.median(recovery[part] for recovery in recoveries) for part in PARTS)
            rows.append(f"| {name} | {' | '.join(f'{median:.2f}' for median in medians)} |")
    return "\n".join(rows)


def main() -> None:
    names = [way.name for way in WAYS]
    parser = argparse.ArgumentParser(prog="benchmarks.recovery", description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=names, default=names)
    parser.add_argument("--kills", type=int, default=9, help="for the script that starts at once")
    parser.add_argument("--slow-kills", type=int, default=3, help="for the script that takes 30 s to start")
    parser.add_argument("--sandbox", help="the folder of a running sandbox to use")
    options = parser.parse_args()

    sandbox = Sandbox(options.sandbox or tempfile.mkdtemp(prefix="rtj-bench-"))
    try:
        if not options.sandbox:
            sandbox.up()
        for start_seconds, kills in ((0, options.kills), (30, options.slow_kills)):
            results = {}
            for way in (way for way in WAYS if kills and way.name in options.ways):
                print(f"{way.name}: {kills} kills, {start_seconds} s to start", file=sys.stderr)
                results[way.name] = race(sandbox, way, kills, start_seconds)
            if results:
                print(f"\nA script that takes {start_seconds} s more to start, on {os.cpu_count()} cores:\n")
                print(table(results, kills), profile(results), sep="\n\n", flush=True)
    finally:
        if not options.sandbox:
            sandbox.down(purge=True)


main()
