"""Writes each job's TrainingHistory, for `rtj report`.

New entries collect in memory, and are written after an incident, when the job stops, and otherwise at every twelfth
status interval. That happens in a separate task, so a reconcile neither waits for it nor fails with it.
"""

import asyncio
import logging
from dataclasses import dataclass, field

from rtj.api import history as api_history
from rtj.api import names
from rtj.api.history import History
from rtj.api.model import Json
from rtj.api.status import JobStatus, Phase
from rtj.cluster.jobs import Job
from rtj.control import logs
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError
from rtj.policy import history
from rtj.policy.assessment import Assessment

log = logging.getLogger(__name__)

HISTORIES = f"/apis/{names.API_VERSION}/{api_history.PLURAL}"
_STATUS_WRITES_PER_WRITE = 12
_RETRY_SECONDS = 5.0


@dataclass
class _PendingHistory:
    """The part of a job's history that has not been written yet."""

    job: Job
    written_at: float
    unwritten: History = field(default_factory=History)
    last_round: tuple[int, int] | None = None


class HistoryWriter:
    def __init__(self, api: AsyncClient) -> None:
        self._api = api
        self._pending: dict[str, _PendingHistory] = {}
        self._due: dict[str, None] = {}
        self._writer: asyncio.Task[None] | None = None
        self._last_problem = ""

    def record(
        self, job: Job, before: JobStatus, assessment: Assessment | None, now: float, status_interval: float
    ) -> None:
        """Call this after each reconcile. `status_interval` is the time between writes of the job's progress."""
        status = job.status
        is_written = status.update_time != before.update_time
        if status.attempt == 0 or not (is_written or status.live):
            return
        pending = self._pending.setdefault(job.uid, _PendingHistory(job, now))
        pending.job = job
        if is_written:
            pending.unwritten = history.extend(pending.unwritten, history.from_status(status, now))
        if assessment and pending.last_round != (assessment.attempt, assessment.rounds):
            pending.last_round = assessment.attempt, assessment.rounds
            pending.unwritten = history.extend(pending.unwritten, history.from_assessment(assessment, now))
        has_stopped = status.is_over or status.phase is Phase.SUSPENDED
        has_new_incident = status.recovery is None and (
            before.recovery is not None or status.incidents != before.incidents
        )
        if has_stopped or has_new_incident or now >= pending.written_at + _STATUS_WRITES_PER_WRITE * status_interval:
            pending.written_at, self._due[job.uid] = now, None
            if self._writer is None or self._writer.done():
                self._writer = asyncio.create_task(self._write_due())

    def forget(self, job_uid: str) -> None:
        self._pending.pop(job_uid, None)
        self._due.pop(job_uid, None)

    async def _write_due(self) -> None:
        while self._due:
            del self._due[uid := next(iter(self._due))]
            pending = self._pending[uid]
            logs.set_job(pending.job)
            entries, pending.unwritten = pending.unwritten, History()
            try:
                await self._write(pending.job, entries)
            except Exception as error:
                self._log_failure(error)
                is_refused = isinstance(error, ApiError) and error.code < 500 and error.code not in (409, 429)
                if not is_refused and uid in self._pending:
                    pending.unwritten, self._due[uid] = history.extend(entries, pending.unwritten), None
                    await asyncio.sleep(_RETRY_SECONDS)
            if pending.job.status.is_over and uid not in self._due:
                self.forget(uid)

    async def _write(self, job: Job, entries: History) -> None:
        path = protocol.within(job.namespace, HISTORIES, job.name)
        try:
            stored = await self._api.request("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
            await self._api.request("POST", protocol.within(job.namespace, HISTORIES), _body(job, entries, {}))
            return
        whole = history.extend(_read(job, stored), entries)
        await self._api.request("PUT", path, _body(job, whole, stored["metadata"]))

    def _log_failure(self, error: Exception) -> None:
        problem = str(error.code) if isinstance(error, ApiError) else type(error).__name__
        if problem != self._last_problem:
            advice = " If rtj was upgraded, apply its CRDs too: Helm does not." if problem == "404" else ""
            log.warning("A job's history can't be written, so its report may have gaps: %r.%s", error, advice)
        self._last_problem = problem


def _read(job: Job, stored: Json) -> History:
    """Return the stored history, or an empty one if it is invalid or belongs to an earlier job with this name."""
    if all(owner["uid"] != job.uid for owner in stored["metadata"].get("ownerReferences", ())):
        return History()
    try:
        return History.model_validate(stored.get("history", {}))
    except ValueError:
        return History()


def _body(job: Job, whole: History, metadata: Json) -> Json:
    owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": job.name, "uid": job.uid}
    return {
        "apiVersion": names.API_VERSION,
        "kind": api_history.KIND,
        "metadata": {**metadata, "name": job.name, "ownerReferences": [owner]},
        "history": whole.to_json(),
    }
