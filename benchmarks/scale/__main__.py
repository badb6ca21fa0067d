"""Runs the benchmark, and prints its table in Markdown."""

import argparse
import random
import statistics
import sys
import time

from benchmarks.scale.cluster import Cluster, simulated
from benchmarks.tables import markdown

_WARM_UP_SECONDS = 12  # until the first round of timings is in
_STEADY_SECONDS = 30
_KILLS = 15
_HEADINGS = ["Jobs", "Pods each", "Started after", "Next attempt after", "Cores", "Reports a second"]
_HEADINGS += ["Writes a second", "Peak memory", "Failover", "Its peak memory"]


def measure(cluster: Cluster, jobs: int, pods: int, ranks: int) -> list[str]:
    began = time.monotonic()
    cluster.submit(jobs, pods, ranks)
    cluster.ask("wait_until_steady")
    started = time.monotonic() - began
    time.sleep(_WARM_UP_SECONDS)
    cores, reports, writes = steady_rates(cluster)
    kills = []
    for _ in range(_KILLS):
        kills.append(cluster.ask("kill"))
        time.sleep(random.uniform(2, 2 + pods / 400))  # a large job's next kill may meet a round of timings
    peak, began = cluster.peak_mebibytes(), time.monotonic()
    cluster.drain_the_leader()
    cluster.ask("wait_until_steady")
    taken_over = time.monotonic() - began
    time.sleep(_WARM_UP_SECONDS)
    if (extra := cluster.ask("count")["attempts"] - jobs - _KILLS) != 0:
        raise SystemExit(f"{extra} attempt(s) began without a fault.")
    next_attempt = f"{statistics.median(kills):.2f} s ({min(kills):.2f} to {max(kills):.2f})"
    rates = [f"{cores:.2f}", f"{reports:,.0f}", f"{writes:.2f}"]
    takeover = [f"{taken_over:.0f} s", f"{cluster.peak_mebibytes():.0f} MiB"]
    return [str(jobs), f"{pods:,}", f"{started:.1f} s", next_attempt, *rates, f"{peak:.0f} MiB", *takeover]


def steady_rates(cluster: Cluster) -> list[float]:
    """Return the operator's cores, and the reports and writes of a second, while all jobs train without a fault."""
    gauges = (cluster.cpu_seconds, lambda: cluster.ask("count")["reports"], cluster.writes)
    before = [(gauge(), time.monotonic()) for gauge in gauges]
    time.sleep(_STEADY_SECONDS)
    return [(gauge() - value) / (time.monotonic() - then) for gauge, (value, then) in zip(gauges, before, strict=True)]


def shape(text: str) -> tuple[int, int]:
    jobs, pods = text.split("x")
    return int(jobs), int(pods)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.scale", description=__doc__)
    shapes = [(1, 50), (1, 500), (1, 5000), (500, 8)]
    parser.add_argument("--shapes", nargs="+", type=shape, default=shapes, help="jobs by pods, such as 500x8")
    parser.add_argument("--ranks", type=int, default=1, help="in each pod")
    options = parser.parse_args()
    rows = []
    for jobs, pods in options.shapes:
        with simulated(jobs * pods, options.ranks) as cluster:
            rows.append(measure(cluster, jobs, pods, options.ranks))
        print(" ", rows[-1], file=sys.stderr)
    print(markdown(_HEADINGS, rows))


if __name__ == "__main__":
    main()
