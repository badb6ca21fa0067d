"""Reconciles a job: observes its state, asks `decide` what to do, and carries that out.

The status is written first, under optimistic concurrency, and nothing else happens unless that write succeeds. So the
operator can be killed at any point, and the next leader continues from the stored status.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rtj.api import names
from rtj.api.model import Json
from rtj.api.names import KUEUE_RETRIABLE_ANNOTATION
from rtj.api.policy_state import CommandState
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import Pod
from rtj.cluster.sidecar_image import conflicting_images, image_for_job, unavailable_images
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
from rtj.policy.decision import Decision, Event
from rtj.policy.desired_state import desired_states_of_orphans
from rtj.policy.observed_state import ObservedState, PolicySettings
from rtj.text import listing

_CRD_ADVICE = "If rtj was upgraded, apply its CRD too: Helm does not."


@dataclass(frozen=True)
class ReconcileContext:
    """The services and steps that `JobReconciler` and `InjectedPodReconciler` share."""

    api: AsyncClient
    cache: Cache
    sidecars: SidecarServer
    events: EventRecorder
    stragglers: StragglerAnalyzer
    patcher: PodPatcher
    settings: PolicySettings
    job_defaults: Json
    operator_image: str

    def observe(self, job: Job, pods: Sequence[Pod], capacity: ClusterCapacity | None = None) -> ObservedState:
        cluster = self.cache.cluster_state_for(job, self.sidecars.listening_since, capacity)
        links, assessment = self.sidecars.links_of(pods), self.stragglers.assessment_of(job)
        return ObservedState(job, pods, time.time(), links, cluster, settings=self.settings, assessment=assessment)

    def publish(self, job: Job, observed: ObservedState, decision: Decision) -> None:
        """Send the pods their desired states, and emit the decision's events."""
        self.sidecars.send(decision.desired_states)
        for event in decision.events:
            self.events.emit(job, event, occasion=observed.now)
        self._warn_of_sidecar_images(job, observed.pods)

    def _warn_of_sidecar_images(self, job: Job, pods: Sequence[Pod]) -> None:
        remedy = "Suspend the job and resume it"
        if owner := job.injected_owner:  # deleting its pods won't do: their replacements would take their image
            remedy = f"Delete the {owner.kind}, wait until its pods are gone, and create it again"
        if images := conflicting_images(pods):
            message = f"The pods have different sidecar images, and may fail to train together: {listing(images)}."
            self.events.emit(job, Event("SidecarImagesDiffer", f"{message} {remedy}.", warning=True))
        for image in unavailable_images(pods, self.operator_image):
            message = (
                f"New pods can't pull {image}, the sidecar image that the job started with. "
                f"{remedy} to move to {self.operator_image}, or make that image pullable again."
            )
            self.events.emit(job, Event("SidecarImageUnavailable", message, warning=True))


def requeue_seconds(decision: Decision) -> float | None:
    return None if decision.requeue_time is None else max(0.0, decision.requeue_time - time.time())


class JobReconciler:
    def __init__(self, context: ReconcileContext, scanner: CapacityScanner, creator: PodCreator) -> None:
        self._context, self._api, self._cache, self._events = context, context.api, context.cache, context.events
        self._scanner, self._creator = scanner, creator
        self._statuses = StatusWriter(context.api, context.cache, context.events)
        self._histories = HistoryWriter(context.api)

    async def reconcile(self, job_uid: str) -> float | None:
        """Return in how many seconds to reconcile the job again, if nothing changes before."""
        job = self._statuses.read_job(job_uid)
        if job is None or job.status.is_over or not job.spec.stragglers.is_scoring:
            self._context.stragglers.forget(job_uid)
        if job is None:
            await self._clean_up_after(job_uid)
            return None

        # The defaults change the spec, so they are stored before anything is decided.
        defaults = self._context.job_defaults or None
        if job.is_before_start and not (job.spec.suspend or job.deleting) and job.status.defaults != defaults:
            await self._statuses.write(job, job.status.model_copy(update={"defaults": defaults}))
            return 0.0

        observed = self._observe(job)
        decision = decide(observed)
        image = image_for_job(job, observed.pods, self._context.operator_image)
        if decision.status.to_json() != job.status.to_json():
            # The image is no reason to write. A job that starts changes its phase, before any pod is created.
            if not await self._statuses.write(job, decision.status.model_copy(update={"sidecar_image": image})):
                return 0.0
            job = replace(job, status=(self._statuses.read_job(job_uid) or job).status)
        return await self._carry_out(job, observed, decision, image)

    def _observe(self, job: Job) -> ObservedState:
        observed = self._context.observe(job, self._cache.pods_of(job), self._scanner.capacity)
        if (refusal := self._creator.refusal_of(job)) is None:
            return observed
        is_template_error = refusal.is_invalid and observed.now < refusal.retry_at
        return replace(
            observed, template_error=refusal.message if is_template_error else None, create_error=refusal.message
        )

    async def _carry_out(self, job: Job, observed: ObservedState, decision: Decision, image: str) -> float | None:
        now = observed.now
        self._context.publish(job, observed, decision)
        self._histories.record(
            job, observed.job.status, observed.assessment, now, observed_state.status_seconds(observed)
        )
        if decision.wants_capacity_scan:
            self._scanner.request_scan(job.uid)
        await for_each(decision.relabel, self._relabel)
        if decision.suspend_job:
            await self._suspend(job)
        await self._mark_unretriable(job, observed.pods)
        await for_each(decision.delete, self._delete_pod)
        self._events.emit_for_pods(job, "Deleted", {pod.uid: pod.name for pod in decision.delete})
        if (refusal := self._creator.refusal_of(job)) is None or now >= refusal.retry_at:
            await self._creator.create(job, decision.create, image)
            if self._creator.refusal_of(job):
                return 0.0
        await self._context.patcher.update_operator_ca(observed.pods)
        if decision.delete_job:
            await self._delete(_path_of(job), job.uid)
        if refusal := self._creator.refusal_of(job):
            decision.due_or_requeue(refusal.retry_at, now)
        return requeue_seconds(decision)

    async def _clean_up_after(self, job_uid: str) -> None:
        """Forget a deleted job, and tell the pods that remain of it."""
        self._creator.forget(job_uid)
        self._histories.forget(job_uid)
        self._statuses.forget(job_uid)
        orphans, sidecars = self._cache.orphans_of(job_uid), self._context.sidecars
        sidecars.send(desired_states_of_orphans(orphans, sidecars.links_of(orphans)))
        await self._mark_unretriable(None, orphans)

    async def _relabel(self, pod: Pod) -> None:
        await self._context.patcher.patch(pod, labels={names.NODE_RANK_LABEL: str(pod.node_rank)})

    async def _mark_unretriable(self, job: Job | None, pods: Sequence[Pod]) -> None:
        """Tell Kueue which pod groups get no more pods, so that it frees their quota."""
        patch, annotations = self._context.patcher.patch, {KUEUE_RETRIABLE_ANNOTATION: "false"}
        await for_each(kueue.pods_to_retire(job, pods), lambda pod: patch(pod, annotations=annotations))

    async def _suspend(self, job: Job) -> None:
        patch = {"metadata": {"uid": job.uid}, "spec": {"suspend": True}}
        try:
            self._cache.jobs.put(await self._api.request("PATCH", _path_of(job), patch))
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


class StatusWriter:
    """Writes jobs' status, and remembers the fields that the API server drops.

    After `helm upgrade` the CRD is still the old one, and the API server silently prunes new fields. Without this
    memory the policy would lose its state, and would find the same change to write in every reconcile.
    """

    def __init__(self, api: AsyncClient, cache: Cache, events: EventRecorder) -> None:
        self._api, self._jobs, self._events = api, cache.jobs, events
        self._pruned: dict[str, tuple[JobStatus, JobStatus]] = {}  # by job uid: the status as stored, and as written

    def read_job(self, uid: str) -> Job | None:
        """Return the cached job, with the pruned fields restored, or inferred if another operator wrote its status."""
        if (job := self._jobs.get(uid)) is None:
            return None
        if (pruned := self._pruned.get(uid)) and job.status == pruned[0]:
            return replace(job, status=pruned[1])
        status = infer_pruned_fields(job.status)
        return job if status is job.status else replace(job, status=status)

    def forget(self, job_uid: str) -> None:
        self._pruned.pop(job_uid, None)

    async def write(self, job: Job, status: JobStatus) -> bool:
        """Return False if the job has changed or gone since it was cached. The cache is then brought up to date."""
        version, written = str(self._jobs.version(job.uid)), status.to_json()
        metadata = {"name": job.name, "namespace": job.namespace, "uid": job.uid, "resourceVersion": version}
        body = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "status": written}
        try:
            stored = await self._api.request("PUT", f"{_path_of(job)}/status", body)
        except ApiError as error:
            if error.code == 422:
                self._warn(job, error.message)
            if error.code not in (404, 409):
                raise
            await self._refresh(job)
            return False
        self._jobs.put(stored)
        self.forget(job.uid)
        if stored["status"] != written:
            self._pruned[job.uid] = JobStatus.model_validate(stored["status"]), JobStatus.model_validate(written)
            if fields := sorted(set(_missing_fields(written, stored["status"], "status"))):
                self._warn(job, f"The CRD lacks {listing(fields)}, so a restart of the operator loses those fields.")
        return True

    async def _refresh(self, job: Job) -> None:
        try:
            fresh = await self._api.request("GET", _path_of(job))
        except ApiError as error:
            if error.code != 404:
                raise
            fresh = None
        if fresh and fresh["metadata"]["uid"] == job.uid:
            self._jobs.put(fresh)
        else:
            self._jobs.remove(job.uid)

    def _warn(self, job: Job, problem: str) -> None:
        self._events.emit(job, Event("StatusRefused", f"{problem} {_CRD_ADVICE}", warning=True))


def infer_pruned_fields(stored: JobStatus) -> JobStatus:
    """Return the status with safe values for the pruned fields whose defaults would do harm.

    Every write has `commands`, so a status without it has been pruned, or was written by an earlier release.
    """
    if "commands" in stored.model_fields_set or not (stored.attempt and stored.update_time):
        return stored
    # Counting rounds from 1 again would pass off a command's old choice of checkpoint as current. A round lasts for
    # at least one write, so no pod has seen a number as high as the last write's time in milliseconds.
    commands = CommandState(round=round(stored.update_time * 1000))
    # Only `Training` gives a base step. A script that is mistaken for one with `Training` never seems to step again.
    is_plain_script = stored.step is not None and stored.goodput_inputs.base_step is None
    return stored.model_copy(update={"commands": commands, "steps_from_optimizer": is_plain_script or None})


def _missing_fields(written: object, stored: object, path: str) -> Iterator[str]:
    if isinstance(written, dict) and isinstance(stored, dict):
        for key, value in written.items():
            if key in stored:
                yield from _missing_fields(value, stored[key], f"{path}.{key}")
            elif value is not None:
                yield f"{path}.{key}"
    elif isinstance(written, list) and isinstance(stored, list):
        for each, stored_each in zip(written, stored, strict=False):
            yield from _missing_fields(each, stored_each, path)


def _path_of(job: Job) -> str:
    return protocol.within(job.namespace, protocol.JOBS, job.name)
