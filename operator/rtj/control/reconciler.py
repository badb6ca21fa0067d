"""One pass over one job: gather the situation, ask the policy, and carry out its decision."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace

from rtj.api import names, spec
from rtj.api.model import Json
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.control.cache import Cache
from rtj.control.capacity_scanner import CapacityScanner
from rtj.control.events import EventRecorder
from rtj.control.history_writer import HistoryWriter
from rtj.control.pod_writer import PodCreator, PodPatcher
from rtj.control.sidecar_server import SidecarServer
from rtj.control.straggler_analyzer import StragglerAnalyzer
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient, for_each
from rtj.kube.errors import ApiError
from rtj.policy import kueue, observed_state
from rtj.policy.decide import decide
from rtj.policy.decision import Event
from rtj.policy.desired_state import desired_states_of_orphans
from rtj.policy.observed_state import ObservedState, PolicySettings

_CRD_ADVICE = "If rtj was upgraded, apply its CRD too: Helm does not."
_OLD_CRD_SECONDS = 1.0


class JobReconciler:
    def __init__(
        self,
        api: AsyncClient,
        cache: Cache,
        hub: SidecarServer,
        events: EventRecorder,
        speeds: StragglerAnalyzer,
        surveyor: CapacityScanner,
        maker: PodCreator,
        patches: PodPatcher,
        settings: PolicySettings,
        defaults: Json,
    ) -> None:
        self._api = api
        self._cache = cache
        self._hub = hub
        self._events = events
        self._speeds = speeds
        self._surveyor = surveyor
        self._maker = maker
        self._patches = patches
        self._settings = settings
        self._defaults = defaults or None
        self._historian = HistoryWriter(api)
        self._crd_is_current = True

    async def run_pass(self, job_uid: str) -> float | None:
        job, now = self._cache.jobs.get(job_uid), time.time()
        if job is None or job.status.is_over or not job.spec.stragglers.is_scoring:
            self._speeds.forget(job_uid)
        if job is None:
            self._maker.forget(job_uid)
            self._historian.forget(job_uid)
            orphans = self._cache.orphans_of(job_uid)
            self._hub.send(desired_states_of_orphans(orphans, self._hub.links_of(orphans)))
            await self._retire(None, orphans)
            return None
        is_starting = job.takes_new_defaults and not (job.spec.suspend or job.deleting)
        if is_starting and job.status.defaults != self._defaults and await self._lay_defaults_under(job):
            return 0.0
        job = self._cache.jobs.get(job_uid) or job
        observed = self._situation(job, now)
        decision = decide(observed)

        if decision.status.to_json() != job.status.to_json() and not await self._write_status(job, decision.status):
            return 0.0
        job = replace(job, status=(self._cache.jobs.get(job_uid) or job).status)  # as it was stored
        self._hub.send(decision.desired_states)
        self._historian.note(
            job, observed.job.status, observed.assessment, now, observed_state.status_seconds(observed)
        )
        for event in decision.events:
            self._events.emit(job, event, occasion=now)
        if decision.wants_survey and self._crd_is_current:
            self._surveyor.ask(job_uid)
        await for_each(decision.relabel, self._relabel)
        if decision.suspend_job:
            await self._suspend(job)
        await self._retire(job, observed.pods)
        await for_each(decision.delete, self._delete_pod)
        self._events.emit_for_pods(job, "Deleted", {pod.uid: pod.name for pod in decision.delete})
        if (refusal := self._maker.refusal_of(job)) is None or now >= refusal.retry_at:
            await self._maker.create(job, decision.create)
            if self._maker.refusal_of(job):
                return 0.0
        await self._patches.hand_over_ca(observed.pods)
        if decision.delete_job:
            await self._delete(protocol.within(job.namespace, protocol.JOBS, job.name), job.uid)
        if refusal := self._maker.refusal_of(job):
            decision.due_or_requeue(refusal.retry_at, now)
        if not self._crd_is_current:  # each pass finds something to write again, which calls for the next
            await asyncio.sleep(_OLD_CRD_SECONDS)
        return None if decision.requeue_time is None else max(0.0, decision.requeue_time - time.time())

    async def _lay_defaults_under(self, job: Job) -> bool:
        """They are stored before any pod is made. Say whether the job has changed, and needs a new pass."""
        is_written = await self._write_status(job, job.status.model_copy(update={"defaults": self._defaults}))
        stored = self._cache.jobs.get(job.uid)
        if not is_written or stored is None or stored.status.defaults != job.status.defaults:
            return True
        message = f"The job runs without jobDefaults, since the CRD has no status for them. {_CRD_ADVICE}"
        self._events.emit(job, Event("OldCRD", message, warning=True))
        return False

    def _situation(self, job: Job, now: float) -> ObservedState:
        pods, refusal = self._cache.pods_of(job), self._maker.refusal_of(job)
        survey = self._surveyor.survey if self._crd_is_current else None
        return ObservedState(
            job,
            pods,
            now,
            self._hub.links_of(pods),
            self._cache.cluster_around(job, self._hub.listening_since, survey),
            template_error=refusal.message if refusal and refusal.is_invalid and now < refusal.retry_at else None,
            settings=self._settings,
            assessment=self._speeds.assessment_of(job) if self._crd_is_current else None,
            create_error=refusal.message if refusal else None,
        )

    async def _write_status(self, job: Job, status: JobStatus) -> bool:
        """Say whether the job was still as the decision saw it."""
        path = protocol.within(job.namespace, protocol.JOBS, job.name)
        version = str(self._cache.jobs.version(job.uid))
        metadata = {"name": job.name, "namespace": job.namespace, "uid": job.uid, "resourceVersion": version}
        body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "status": status.to_json()}
        try:
            stored = await self._api.request("PUT", f"{path}/status", body)
            self._cache.jobs.put(stored)
            self._crd_is_current = "commands" in stored["status"]  # an older one drops it without a word
            if not self._crd_is_current:
                message = f"The CRD drops parts of the status, so the job is watched only in part. {_CRD_ADVICE}"
                self._events.emit(job, Event("OldCRD", message, warning=True))
            return True
        except ApiError as error:
            if error.code == 422:
                self._events.emit(job, Event("StatusRefused", f"{error.message} {_CRD_ADVICE}", warning=True))
            if error.code not in (404, 409):
                raise
        try:
            fresh = await self._api.request("GET", path)
        except ApiError as error:
            if error.code != 404:
                raise
            fresh = None
        if fresh and fresh["metadata"]["uid"] == job.uid:
            self._cache.jobs.put(fresh)
        else:
            self._cache.jobs.remove(job.uid)
        return False

    async def _relabel(self, pod: Pod) -> None:
        await self._patches.patch(pod, labels={names.NODE_RANK_LABEL: str(pod.node_rank)})

    async def _retire(self, job: Job | None, pods: Sequence[Pod]) -> None:
        last = {spec.KUEUE_RETRIABLE_ANNOTATION: "false"}
        await for_each(kueue.pods_to_retire(job, pods), lambda pod: self._patches.patch(pod, annotations=last))

    async def _suspend(self, job: Job) -> None:
        patch = {"metadata": {"uid": job.uid}, "spec": {"suspend": True}}
        try:
            self._cache.jobs.put(
                await self._api.request("PATCH", protocol.within(job.namespace, protocol.JOBS, job.name), patch)
            )
        except ApiError as error:
            message = f"Training has stopped, and keeps its pods until spec.suspend is set: {error.message}"
            self._events.emit(job, Event("SuspendRefused", message, warning=True))
            raise

    async def _delete_pod(self, pod: Pod) -> None:
        answer = await self._delete(protocol.within(pod.namespace, protocol.PODS, pod.name), pod.uid)
        if "deletionTimestamp" in answer.get("metadata", {}):
            self._cache.pods.put(answer)
        else:
            self._cache.pods.remove(pod.uid)

    async def _delete(self, path: str, uid: str) -> Json:
        try:
            return await self._api.request("DELETE", path, {"preconditions": {"uid": uid}})
        except ApiError as error:
            if error.code not in (404, 409):
                raise
            return {}
