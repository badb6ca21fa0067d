"""A simulation whose ranks report how long they compute."""

import random

from rtj.policy.stragglers.scorer import PodTimings, StragglerScorer
from tests.unit.policy.simulation import Simulation
from trainer_sidecar.protocol.timings import RankTimings, Timings

SECTIONS = {"data": 0.05, "forward": 0.3, "backward": 0.6, "optimizer": 0.05}


def quarantined(sim):
    return [strike.node for strike in sim.status.strikes if strike.quarantined_until]


class TimedSimulation(Simulation):
    """`slow` multiplies times by node, by rank, or by rank and section. A healthy step takes a second."""

    def __init__(self, seed=0, **options):
        super().__init__(**options)
        self.slow = {}
        self.scorer = StragglerScorer()
        self.saves_on_stop, self.last_step = True, None
        self.noise = 0.0
        self._random = random.Random(seed)

    @classmethod
    def healthy(cls, **options):
        sim = cls.training(**options)
        sim.save()
        sim.rounds(4)
        return sim

    def rounds(self, count, until=lambda: False, **timings):
        """Ranks that are asked to stop save and do so. No replacement warms up by itself."""
        for _ in range(count):
            sections = {pod: self._sections(pod) for pod in self.running()}
            step_seconds = max(sum(own.values()) for own in sections.values())
            self.step(5, step_seconds, reconcile=False)
            entries = []
            for pod, own in sections.items():
                if self._uses_training:
                    self._advance(pod, saves_on_stop=self.saves_on_stop, last_step=self.last_step)
                rank = RankTimings(pod.node_rank, 5, step_seconds, sum(own.values()), own)
                entries.append(PodTimings(pod.node, pod.node_rank, Timings(0, 0, (rank,), **timings)))
            self.assessment = self.scorer.assess(self.status.attempt, entries, self.observed().job.spec.stragglers)
            self.reconcile()
            self.obey_stop()
            if until() or not self.running():
                return

    def obey_stop(self):
        if any(self.told_to_stop()):
            self.save_and_stop()
            self.reconcile()
            self.step(1)
            self.save()

    def restart_operator(self):
        self.scorer, self.assessment = StragglerScorer(), None
        super().restart_operator()

    def _sections(self, pod):
        factor = self.slow.get(pod.node, 1) * self.slow.get(pod.node_rank, 1) * self.slow.get("all", 1)
        factor *= self._random.lognormvariate(0, self.noise)
        return {
            name: seconds * factor * self.slow.get((pod.node_rank, name), 1) * self._random.uniform(0.98, 1.02)
            for name, seconds in SECTIONS.items()
        }
