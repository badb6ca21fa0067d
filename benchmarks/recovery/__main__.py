"""Runs the benchmark, and prints its tables in Markdown."""

import argparse
import os
import sys
from collections.abc import Iterator

from benchmarks.recovery import failovers, outages, pauses, preemptions, tables
from benchmarks.recovery.kills import time_recoveries
from benchmarks.recovery.ways import KILL_WAYS, RTJ, WAYS_AT_DEFAULTS, Way
from benchmarks.sandboxes import given_or_temporary
from rtj.sandbox import Sandbox


def kill(sandbox: Sandbox, options: argparse.Namespace) -> None:
    for start_seconds, kills in ((0, options.kills), (30, options.slow_kills)):
        results = {}
        for way in (way for way in KILL_WAYS if kills and way.name in options.ways):
            print(f"{way.name}: {kills} kills, {start_seconds} s to start", file=sys.stderr)
            results[way.name] = time_recoveries(sandbox, way, kills, start_seconds)
        if results:
            title = f"A script that takes {start_seconds} s more to start"
            _show(title, tables.kills(results, kills), tables.profile(results))


def poweroff(sandbox: Sandbox, options: argparse.Namespace) -> None:
    results = {
        way.name: (outages.measure(sandbox, way, outages.power_off, tries, outages.TRAINING_SCRIPT), tries)
        for way, tries in _entrants(options, "power-offs", options.poweroffs, options.peer_poweroffs)
    }
    if results:
        _show("A node loses power", tables.outages(results, with_culprit=False))


def hang(sandbox: Sandbox, options: argparse.Namespace) -> None:
    results = {}
    for way, tries in _entrants(options, "hangs", options.hangs, options.peer_hangs):
        results[way.name] = outages.measure(sandbox, way, outages.hang, tries, outages.TRAINING_SCRIPT), tries
        if way is RTJ:
            plain = outages.measure(sandbox, way, outages.hang, tries, outages.PLAIN_SCRIPT)
            results["rtj, unmodified script"] = plain, tries
    if results:
        _show("A rank deadlocks", tables.outages(results, with_culprit=True))


def preempt(sandbox: Sandbox, options: argparse.Namespace) -> None:
    results = {
        way.name: (preemptions.steps_lost(sandbox, way, tries), tries)
        for way, tries in _entrants(options, "preemptions", options.preemptions, options.peer_preemptions)
    }
    if results:
        _show(f"A preemption with {preemptions.NOTICE_SECONDS} s of notice", tables.preemptions(results))


def resize(sandbox: Sandbox, options: argparse.Namespace) -> None:
    if results := pauses.measure(sandbox, options.resizes, options.ways):
        _show("How long training pauses", tables.pauses(results, against=pauses.RECREATING))


def failover(sandbox: Sandbox, options: argparse.Namespace) -> None:
    if options.failovers and RTJ.name in options.ways:
        results = failovers.measure(sandbox, options.failovers)
        _show("A rank dies as the operator fails", tables.failovers(results))


def _entrants(options: argparse.Namespace, what: str, ours: int, theirs: int) -> Iterator[tuple[Way, int]]:
    for way in WAYS_AT_DEFAULTS:
        if (tries := ours if way is RTJ else theirs) and way.name in options.ways:
            print(f"{way.name}: {tries} {what}", file=sys.stderr)
            yield way, tries


def _show(title: str, *texts: str) -> None:
    print(f"\n{title}, on {os.cpu_count()} cores:", *texts, sep="\n\n", flush=True)


def main() -> None:
    names = [way.name for way in KILL_WAYS]
    faults = {fault.__name__: fault for fault in (kill, poweroff, hang, preempt, resize, failover)}
    parser = argparse.ArgumentParser(prog="benchmarks.recovery", description=__doc__)
    parser.add_argument("--ways", nargs="+", choices=names, default=names, help="recreate meets only kills and resizes")
    parser.add_argument("--faults", nargs="+", choices=faults, default=list(faults))
    parser.add_argument("--kills", type=int, default=9, help="for the script that starts at once")
    parser.add_argument("--slow-kills", type=int, default=3, help="for the script that takes 30 s to start")
    for name, ours, theirs in (("poweroffs", 3, 1), ("hangs", 3, 1), ("preemptions", 20, 3)):
        parser.add_argument(f"--{name}", type=int, default=ours, help="for rtj")
        parser.add_argument(f"--peer-{name}", type=int, default=theirs, help="for torchrun and ft_launcher")
    parser.add_argument("--resizes", type=int, default=7, help="for each row of the table of pauses")
    parser.add_argument("--failovers", type=int, default=3, help="for each way in which the leader can fail")
    parser.add_argument("--sandbox", help="the folder of a running sandbox to use")
    options = parser.parse_args()

    with given_or_temporary(options.sandbox) as sandbox:
        for fault in options.faults:
            faults[fault](sandbox, options)


if __name__ == "__main__":
    main()
