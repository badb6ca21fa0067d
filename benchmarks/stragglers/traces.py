"""Synthetic jobs. A trace is a matrix of compute seconds, by step and rank, that each effect multiplies.

A fault belongs to a device instead, so that it stays behind when ranks move.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np

from rtj.policy.stragglers.detector import WHOLE_STEP, RankInterval

_REPORT_SECONDS = 10


class Job:
    def __init__(self, ranks: int, seed: list[int]) -> None:
        self.random = random = np.random.default_rng(seed)
        self.ranks = ranks
        self.per_node = int(random.choice([1, 8])) if ranks > 8 else 1
        self.faulty: set[str] = set()
        self._devices = np.arange(ranks)  # by rank

        self.stages = int(random.choice([each for each in (2, 4, 8, 16) if each <= ranks // 2]))
        tensor = int(random.choice([each for each in (1, 2, 4, 8) if each * self.stages <= ranks]))
        rank = np.arange(ranks)
        if random.random() < 0.7:  # The pipeline is the outermost axis, as in Megatron.
            self.stage, self.replica = rank // (ranks // self.stages), rank % (ranks // self.stages) // tensor
        else:
            self.stage, self.replica = rank // tensor % self.stages, rank // (tensor * self.stages)

        step_seconds = float(random.choice([0.5, 2, 20]))
        self.steps_per_report = math.ceil(_REPORT_SECONDS / step_seconds)
        self.steps = self.steps_per_report * int(random.integers(16, 33))
        jitter = random.normal(0, random.uniform(0.005, 0.03), (self.steps, ranks))
        self.seconds = step_seconds * np.exp(jitter + random.normal(0, 0.015, ranks))
        self.seconds[0] *= random.uniform(1.5, 4, ranks)  # Warm-up.
        self._speeds = np.ones((self.steps, ranks))  # by device

    def node(self, rank: int) -> str:
        return f"node-{self._devices[rank] // self.per_node}"

    def reports(self) -> Iterator[dict[int, RankInterval]]:
        for start in range(0, self.steps, self.steps_per_report):
            steps = slice(start, start + self.steps_per_report)
            medians = np.median(self.seconds[steps] / self._speeds[steps, self._devices], axis=0).tolist()
            yield {
                rank: RankInterval(self.node(rank), self.steps_per_report, {WHOLE_STEP: seconds})
                for rank, seconds in enumerate(medians)
            }

    def swap(self, node_rank: int, other: int) -> None:
        by_pod = self._devices.reshape(-1, self.per_node)
        by_pod[[node_rank, other]] = by_pod[[other, node_rank]]

    def slow_down(self, ranks: range) -> None:
        """To 33% to 65% of their speed: from the start in half of the traces, or else from before the middle."""
        start = 0 if self.random.random() < 0.5 else int(self.steps * self.random.uniform(0.2, 0.5))
        self._speeds[start:, ranks] = self.random.uniform(0.33, 0.65)
        self.faulty.update(map(self.node, ranks))


def slow_gpu(job: Job) -> None:
    rank = int(job.random.integers(job.ranks))
    job.slow_down(range(rank, rank + 1))


def slow_node(job: Job) -> None:
    first = int(job.random.integers(job.ranks // job.per_node)) * job.per_node
    job.slow_down(range(first, first + job.per_node))


def uneven_stages(job: Job) -> None:
    """All stages differ a little, and one a lot: the last in half of the traces, or else any."""
    weights = job.random.uniform(0.95, 1.05, job.stages)
    if job.random.random() < 0.5:
        weights[-1] *= job.random.uniform(1.3, 2.2)
    else:
        weights[job.random.integers(job.stages)] *= job.random.uniform(1.3, 1.8)
    job.seconds *= weights[job.stage]


def uneven_sequences(job: Job) -> None:
    """Each step's batch is as heavy for all ranks of one data-parallel replica."""
    spread = job.random.uniform(0.05, 0.3)
    job.seconds *= job.random.lognormal(0, spread, (job.steps, job.replica.max() + 1))[:, job.replica]


def gc_pauses(job: Job) -> None:
    paused = job.random.random(job.seconds.shape) < job.random.uniform(0.01, 0.1)
    job.seconds *= 1 + paused * job.random.uniform(0.3, 2, job.seconds.shape)


def drift(job: Job) -> None:
    """All ranks take up to twice as long by the end, each at a slightly different rate."""
    growth = job.random.uniform(0.2, 1) * job.random.uniform(0.9, 1.1, job.ranks)
    job.seconds *= 1 + np.outer(np.linspace(0, 1, job.steps), growth)


def several_workloads(job: Job) -> None:
    effects = (uneven_stages, uneven_sequences, gc_pauses, drift)
    for index in job.random.choice(len(effects), job.random.integers(2, 5), replace=False):
        effects[index](job)


def fault_among_workloads(job: Job) -> None:
    several_workloads(job)
    (slow_gpu if job.random.random() < 0.5 else slow_node)(job)


KINDS: dict[str, Callable[[Job], None]] = {
    "A slow GPU": slow_gpu,
    "A slow node": slow_node,
    "Uneven stages": uneven_stages,
    "Uneven sequence lengths": uneven_sequences,
    "GC pauses": gc_pauses,
    "Drift": drift,
    "Two to four of the last four": several_workloads,
    "Those, and a slow GPU or node": fault_among_workloads,
}
TRACES_BY_SIZE = {8: 24, 16: 24, 32: 24, 64: 24, 128: 12, 256: 4, 1024: 1, 4096: 1}


def jobs(kind: str, seed: int) -> Iterator[Job]:
    for ranks, count in TRACES_BY_SIZE.items():
        for index in range(count):
            job = Job(ranks, [seed, list(KINDS).index(kind), ranks, index])
            KINDS[kind](job)
            yield job
