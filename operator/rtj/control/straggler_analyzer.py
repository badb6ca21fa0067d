"""Each job's timings, from the pods' reports to an assessment. Judging runs in a thread: it grows with the ranks."""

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
class _Case:
    work: tuple[object, ...]  # with any other, a rank's number would mean something else
    rounds: RoundCollector
    panel: StragglerScorer = field(default_factory=StragglerScorer)
    assessment: Assessment | None = None
    judging: asyncio.Task[None] | None = None


class StragglerAnalyzer:
    def __init__(self, mark_job: Callable[[str], None]) -> None:
        self._mark_job = mark_job
        self._cases: dict[str, _Case] = {}

    def assessment_of(self, job: Job) -> Assessment | None:
        case = self._cases.get(job.uid)
        return case.assessment if case else None

    def forget(self, job_uid: str) -> None:
        self._cases.pop(job_uid, None)

    def take(self, job: Job, pod: Pod, run: AttemptReport) -> None:
        status, live = job.status, job.status.live
        if run.timings is None or live is None or run.attempt != status.attempt or status.scheduling.relabel:
            return
        if pod.node_rank < 0:  # a guest that is not yet known to train
            return
        work, case = (live.size, status.template_hash, status.stages_done), self._cases.get(job.uid)
        if case is None or case.work != work:
            case = self._cases[job.uid] = _Case(work, RoundCollector(status.attempt, live.size))
        elif case.rounds.attempt != status.attempt:
            case.rounds = RoundCollector(status.attempt, live.size)
        entries = case.rounds.offer(PodTimings(pod.node or "", pod.node_rank, run.timings))
        if entries and case.judging is None:
            case.judging = asyncio.create_task(self._judge(job, case, entries))

    async def _judge(self, job: Job, case: _Case, entries: Sequence[PodTimings]) -> None:
        try:
            assessment = await asyncio.to_thread(case.panel.assess, job.status.attempt, entries, job.spec.stragglers)
        except Exception:
            logs.set_job(job)
            log.exception("The timings of %s/%s can't be judged, so its history starts again", job.namespace, job.name)
            case.panel, assessment = StragglerScorer(), None
        case.assessment, case.judging = assessment, None
        self._mark_job(job.uid)
