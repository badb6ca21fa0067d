"""Runs the soak: reference jobs without faults, then jobs under faults, then a check for leftovers."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from benchmarks.soak import checks, cluster, journal, manifests, processes
from benchmarks.soak.cluster import retry
from benchmarks.soak.injector import FaultInjector
from benchmarks.soak.jobs import Job
from benchmarks.soak.logs import Logs
from benchmarks.soak.memory import Memory
from benchmarks.soak.report import Outcome
from benchmarks.soak.schedule import Fault
from rtj.sandbox import Sandbox, SandboxError
from rtj.sandbox.layout import OPERATOR_NODE

_SETTLING_SECONDS = 120


class Soak:
    def __init__(self, sandbox: Sandbox, run_journal: journal.Journal, faults: Sequence[Fault], steps: int) -> None:
        self.injector = FaultInjector(sandbox, run_journal, faults)
        self.memory = Memory(sandbox, run_journal.folder / "memory.csv")
        self.outcomes: list[Outcome] = []
        self._sandbox, self._journal, self._faults, self._steps = sandbox, run_journal, faults, steps
        self._logs = Logs(sandbox, run_journal.folder / "logs")
        self._references: dict[str, list[float]] = {}
        self._removals: list[threading.Thread] = []
        self._faults_done, self._is_over = threading.Event(), threading.Event()

    def run(self, seconds: float) -> None:
        run_journal = self._journal
        watchers = [
            run_journal.start(partial(self._repeat, *each)) for each in ((self._logs.copy, 1), (self.memory.sample, 3))
        ]
        try:
            self._take_references()
            lanes = [run_journal.start(partial(self._run_jobs_in_turn, kinds)) for kinds in manifests.LANES]
            run_journal.log(f"{len(self._faults)} faults in {seconds:.0f} s begin")
            self.injector.run(seconds)
            self._faults_done.set()
            run_journal.log("no more faults: the last jobs finish")
            _join(lanes)
            _join(self._removals)
            run_journal.record_failures(journal.LEFTOVERS, self._leftovers())
        finally:
            self._faults_done.set()
            self._is_over.set()
            _join(watchers)
            run_journal.record_failures(
                journal.FAULTS, checks.missing_faults([each.kind for each in self._faults], self.injector.hits)
            )
            run_journal.record_failures(journal.MEMORY, checks.growing_memory(self.memory.lives, seconds))

    def _repeat(self, work: Callable[[], None], seconds: float) -> None:
        while not self._is_over.wait(seconds):
            self._journal.guarded(work)

    def _take_references(self) -> None:
        self._journal.log("running each kind of job without faults")
        jobs = [self._job(f"{kind}-calm", kind) for kind in itertools.chain(*manifests.LANES)]
        _join([self._journal.start(partial(job.run, is_reference=True)) for job in jobs])
        for job in jobs:
            if not job.has_succeeded:
                raise SandboxError(f"{job.name} did not succeed even without faults.")
            self._references[job.kind] = job.files.weights()[0]
            self._removals.append(self._journal.start(job.remove))

    def _run_jobs_in_turn(self, kinds: Sequence[str]) -> None:
        for number, kind in enumerate(itertools.cycle(kinds), start=1):
            self._journal.guarded(partial(self._run_one, f"{kind}-{number:03d}", kind))
            if self._faults_done.wait(1):
                return

    def _run_one(self, name: str, kind: str) -> None:
        job = self._job(name, kind)
        try:
            job.run()
            job.check(self._references[kind])
            self.outcomes.append(job.outcome())
        finally:
            self._removals.append(self._journal.start(job.remove))

    def _job(self, name: str, kind: str) -> Job:
        return Job(self._sandbox, self._journal, self._logs, name, kind, self._steps)

    def _leftovers(self) -> list[str]:
        """Return every pod and process that remains, even one that belongs to no job, such as a pause process."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        while True:
            pods = retry(lambda: cluster.items(self._sandbox.api, cluster.PODS))
            found = [f"pod {pod['metadata']['name']}" for pod in pods]
            found += [str(each) for each in processes.in_containers(self._sandbox) if each.node != OPERATOR_NODE]
            if not found or time.monotonic() > deadline:
                return [f"{each} is there at the end" for each in found]
            time.sleep(2)


def _join(threads: Sequence[threading.Thread]) -> None:
    for thread in threads:
        thread.join()
