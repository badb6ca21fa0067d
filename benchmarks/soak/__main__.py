"""Runs jobs under seeded faults on a sandbox of its own, and exits 1 if anything went wrong."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.soak import journal, manifests, report, schedule
from benchmarks.soak.soak import Soak
from rtj.sandbox import Sandbox, SandboxError


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=60, help="of faults; the start and the last jobs add a few")
    parser.add_argument("--faults", type=int, default=207, help=f"in all; there are {len(schedule.KINDS)} kinds")
    parser.add_argument("--seed", type=int, default=1, help="for the faults' order, moments, lengths and victims")
    parser.add_argument("--steps", type=int, default=600, help="of each job, at about eight a second")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a chart value")
    parser.add_argument("--out", type=Path, default=Path("build/soak"), help="each run gets a folder in it")
    options = parser.parse_args()
    if not (options.minutes >= 1 and options.faults >= 0 and options.steps >= 50):
        parser.error("it takes 1 minute or more, 0 faults or more, and 50 steps or more")
    return options


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    run_journal = journal.Journal(options.out / time.strftime("%Y%m%d-%H%M%S", time.gmtime()))
    run_journal.folder.mkdir(parents=True)
    sandbox = Sandbox(tempfile.mkdtemp(prefix="rtj-soak-"))
    run_journal.log(f"writing to {run_journal.folder}, with RTJ_SANDBOX_DIR={sandbox.path}")
    try:
        sandbox.up(manifests.NODES, manifests.GPUS, values=options.set)
        seconds = options.minutes * 60
        soak = Soak(sandbox, run_journal, schedule.plan(options.seed, options.faults, seconds), options.steps)
        try:
            run_journal.guarded(lambda: soak.run(seconds))
        except KeyboardInterrupt:
            run_journal.record_failures(journal.HARNESS, ["it was interrupted"])
        title = f"{options.minutes:g} minutes with the seed {options.seed}, on {os.cpu_count()} cores:"
        tables = [report.faults(soak.injector.hits), report.jobs(soak.outcomes), report.memory(soak.memory.lives)]
        text = "\n\n".join([title, *tables, report.checks(run_journal.failures)])
        (run_journal.folder / "report.md").write_text(f"{text}\n")
        print(f"\n{text}\nThe journal and the logs are in {run_journal.folder}.", flush=True)
        if has_failed := any(run_journal.failures.values()):
            shutil.copytree(sandbox.logs, run_journal.folder / "sandbox")
        return int(has_failed)
    finally:
        sandbox.down(purge=True)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SandboxError as error:
        sys.exit(str(error))
