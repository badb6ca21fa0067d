"""Collects ranks' timings from pod reports, and scores each complete round of them.

Scoring grows with the number of ranks, so it runs in a thread, and a reconcile reads the newest assessment. The history
of timings is kept only in memory.
"""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.control import logs
from rtj.policy.assessment import Assessment
from rtj.policy.stragglers.scorer import PodTimings, RoundCollector, StragglerScorer
from trainer_sidecar.protocol.pod import AttemptReport

log = logging.getLogger(__name__)


@dataclass
class _JobAnalysis:
    layout: tuple[object, ...]  # the size, template and stage: if one changes, earlier timings don't compare
    rounds: RoundCollector
    scorer: StragglerScorer = field(default_factory=StragglerScorer)
    assessment: Assessment | None = None
    scoring: asyncio.Task[None] | None = None


class StragglerAnalyzer:
    def __init__(self, enqueue: Callable[[str], None]) -> None:
        self._enqueue = enqueue
        self._analyses: dict[str, _JobAnalysis] = {}

    def assessment_of(self, job: Job) -> Assessment | None:
        analysis = self._analyses.get(job.uid)
        return analysis.assessment if analysis else None

    def forget(self, job_uid: str) -> None:
        self._analyses.pop(job_uid, None)

    def add_timings(self, job: Job, pod: Pod, run: AttemptReport) -> None:
        status, live = job.status, job.status.live
        if run.timings is None or live is None or run.attempt != status.attempt or status.scheduling.relabel:
            return
        if pod.node_rank < 0:  # an injected pod that is not yet known to train
            return
        layout, analysis = (live.size, status.template_hash, status.stages_done), self._analyses.get(job.uid)
        if analysis is None or analysis.layout != layout:
            analysis = self._analyses[job.uid] = _JobAnalysis(layout, RoundCollector(status.attempt, live.size))
        elif analysis.rounds.attempt != status.attempt:
            analysis.rounds = RoundCollector(status.attempt, live.size)
        entries = analysis.rounds.offer(PodTimings(pod.node or "", pod.node_rank, run.timings))
        if entries and analysis.scoring is None:
            analysis.scoring = asyncio.create_task(self._score(job, analysis, entries))

    async def _score(self, job: Job, analysis: _JobAnalysis, entries: Sequence[PodTimings]) -> None:
        try:
            assessment = await asyncio.to_thread(
                analysis.scorer.assess, job.status.attempt, entries, job.spec.stragglers
            )
        except Exception:
            logs.set_job(job)
            log.exception("The timings of %s/%s can't be scored, so its history starts again", job.namespace, job.name)
            analysis.scorer, assessment = StragglerScorer(), None
        analysis.assessment, analysis.scoring = assessment, None
        self._enqueue(job.uid)
