"""Creates and patches a job's pods, and writes the PodGroup and the NetworkPolicy that must exist before them.

PodGroups and NetworkPolicies are not watched, since most clusters have no PodGroup kind. Their writers remember what
they last wrote instead, and the job's owner reference has both deleted with it.
"""

import re
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import GangScheduler
from rtj.api.status import Phase
from rtj.api.units import Amounts
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.control.cache import Cache
from rtj.control.events import EventRecorder
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient, for_each
from rtj.kube.errors import ApiError
from rtj.manifests.network_policy import API_VERSION, build_network_policy
from rtj.manifests.pod import build_pod
from rtj.manifests.pod_group import build_pod_group
from rtj.manifests.sidecar import SidecarConfig
from rtj.manifests.validation import errors_in
from rtj.policy.decision import Event, NewPod

_SCHEDULER_NAMES = {GangScheduler.VOLCANO: "Volcano", GangScheduler.SCHEDULER_PLUGINS: "scheduler-plugins"}
_POLICIES = f"/apis/{API_VERSION}/networkpolicies"
_RETRY_SECONDS = 5.0
_UNDECODABLE = "cannot be handled as a Pod: "


class PodGroups:
    def __init__(self, api: AsyncClient, sidecar_requests: Amounts) -> None:
        self._api = api
        self._sidecar_requests = sidecar_requests
        self._written: dict[str, Json | None] = {}  # by job uid; None once it is deleted

    def forget(self, job_uid: str) -> None:
        self._written.pop(job_uid, None)

    async def sync(self, job: Job, for_new_pods: bool) -> None:
        """Create, update or delete the job's PodGroup.

        A suspended or finished job has none, since it would hold a place in a queue. It is always written again
        before new pods, in case somebody has deleted it.
        """
        if job.spec.gang is None and not self._written.get(job.uid):
            return
        is_idle = job.status.is_over or job.status.phase is Phase.SUSPENDED or job.deleting
        wanted = None if is_idle else build_pod_group(job, self._sidecar_requests)
        if job.uid in self._written and wanted == self._written[job.uid] and not for_new_pods:
            return
        written = self._written.get(job.uid)
        old = GangScheduler(written["apiVersion"]) if written else job.spec.gang
        if old and (wanted is None or wanted["apiVersion"] != old.value):
            await self._delete(job, old)
        if wanted:
            await self._apply(job, wanted)
        self._written[job.uid] = wanted

    async def dry_run(self, job: Job) -> None:
        if wanted := build_pod_group(job, self._sidecar_requests):
            await self._apply(job, wanted, dryRun="All")

    async def _apply(self, job: Job, body: Json, **query: str) -> None:
        gang = GangScheduler(body["apiVersion"])
        try:
            await self._api.apply(_path(job, gang), body, **query)
        except ApiError as error:
            missing = f"{_SCHEDULER_NAMES[gang]} is not installed: the cluster has no PodGroup of {gang.value}"
            cause = missing if error.code == 404 else error.message
            raise ApiError(error.code, {"message": f"spec.runPolicy.schedulingPolicy: {cause}"}) from error

    async def _delete(self, job: Job, gang: GangScheduler) -> None:
        try:
            await self._api.request("DELETE", _path(job, gang))
        except ApiError as error:
            if error.code != 404:
                raise


def _path(job: Job, gang: GangScheduler) -> str:
    return protocol.within(job.namespace, f"/apis/{gang.value}/podgroups", names.group_name(job.name, job.uid))


class NetworkPolicies:
    def __init__(self, api: AsyncClient, extra_ingress: Sequence[Json] | None) -> None:
        """With `extra_ingress` None, jobs get no policy."""
        self._api, self._extra_ingress = api, extra_ingress
        self._written: set[str] = set()

    def forget(self, job_uid: str) -> None:
        self._written.discard(job_uid)

    async def sync(self, job: Job) -> None:
        if self._extra_ingress is None or job.uid in self._written or job.status.is_over or job.deleting:
            return
        body = build_network_policy(job, self._extra_ingress)
        try:
            await self._api.apply(protocol.within(job.namespace, _POLICIES, body["metadata"]["name"]), body)
        except ApiError as error:
            message = f"the job's NetworkPolicy can't be written: {error.message}"
            raise ApiError(error.code, {"message": message}) from error
        self._written.add(job.uid)


def explain_refusal(error: ApiError) -> str | None:
    """Put the refusal of a pod in terms of the job's template. Return None if the template is not what is wrong."""
    if error.code == 422 and error.causes:
        return "; ".join(f"spec.template.{cause.get('field', 'spec')}: {cause['message']}" for cause in error.causes)
    if error.code == 400 and _UNDECODABLE in error.message:
        detail = error.message.partition(_UNDECODABLE)[2].removeprefix("strict decoding error: ")
        renamed, count = re.subn(r'field "', 'field "spec.template.', detail)
        return renamed if count else f"spec.template: {detail}"
    return None


@dataclass(frozen=True)
class CreateRefusal:
    """Why the API server refused the job's last pod. No other is created until `retry_at`."""

    retry_at: float
    message: str
    is_invalid: bool  # the job itself is what is wrong


class PodCreator:
    def __init__(
        self,
        api: AsyncClient,
        cache: Cache,
        events: EventRecorder,
        groups: PodGroups,
        policies: NetworkPolicies,
        sidecar: SidecarConfig,
    ) -> None:
        self._api, self._cache, self._events = api, cache, events
        self._groups, self._policies, self._sidecar = groups, policies, sidecar
        self._refusals: dict[str, CreateRefusal] = {}

    def refusal_of(self, job: Job) -> CreateRefusal | None:
        return self._refusals.get(job.uid)

    def forget(self, job_uid: str) -> None:
        self._refusals.pop(job_uid, None)
        self._groups.forget(job_uid)
        self._policies.forget(job_uid)

    async def create(self, job: Job, pods: list[NewPod], sidecar_image: str) -> None:
        """Create the pods. Call this in every reconcile, even with none: it also syncs the PodGroup and the policy."""
        self._refusals.pop(job.uid, None)
        created_names: dict[str, str] = {}
        sidecar = replace(self._sidecar, image=sidecar_image)
        try:
            if pods and (errors := errors_in(job)):  # it was applied while the webhook was down
                self._record_refusal(job, "; ".join(errors), invalid=True)
                return
            await self._policies.sync(job)
            await self._groups.sync(job, for_new_pods=bool(pods))
            # Create one pod first, so that a refusal costs one request rather than one for each pod.
            if pods and await self._create_pod(job, pods[0], sidecar, created_names):
                await for_each(pods[1:], lambda new: self._create_pod(job, new, sidecar, created_names))
        except (TypeError, AttributeError) as error:
            self._record_refusal(job, f"spec.template is not a pod template: {error}", invalid=True)
        except ApiError as error:
            if error.code >= 500 or error.code == 429:
                raise
            self._record_refusal(job, error.message, invalid=False)
        finally:
            self._events.emit_for_pods(job, "Created", created_names)

    async def _create_pod(self, job: Job, new: NewPod, sidecar: SidecarConfig, created_names: dict[str, str]) -> bool:
        body = build_pod(job, sidecar, new.name, new.node_rank, new.first_attempt, new.avoided_nodes, new.suspect_nodes)
        try:
            created = await self._api.request(
                "POST", protocol.within(job.namespace, protocol.PODS), body, fieldValidation="Strict"
            )
        except ApiError as error:
            if error.code >= 500 or error.code == 429:
                raise
            explanation = explain_refusal(error)
            # A 409 means that an earlier request created the pod and its response was lost. The watch will bring it.
            return self._record_refusal(job, explanation or error.message, invalid=explanation is not None)
        self._cache.pods.put(created)
        created_names[created["metadata"]["uid"]] = new.name
        return True

    def _record_refusal(self, job: Job, message: str, invalid: bool) -> bool:
        self._refusals[job.uid] = CreateRefusal(time.time() + _RETRY_SECONDS, message, invalid)
        self._events.emit(job, Event("FailedCreate", message, warning=True))
        return False


class PodPatcher:
    """Changes the labels and annotations of running pods, and updates the cache with the result."""

    def __init__(self, api: AsyncClient, cache: Cache, operator_ca: str) -> None:
        self._api, self._stores, self._ca = api, (cache.pods, cache.groups.injected_pods), operator_ca

    async def patch(self, pod: Pod, **metadata: Json) -> None:
        patch = {"metadata": {"uid": pod.uid, **metadata}}
        try:
            body = await self._api.request("PATCH", protocol.within(pod.namespace, protocol.PODS, pod.name), patch)
        except ApiError as error:
            if error.code != 404:
                raise
            body = None
        for store in self._stores:
            if body:
                store.put(body)
            else:
                store.remove(pod.uid)

    async def update_operator_ca(self, pods: Iterable[Pod]) -> None:
        """Give pods the operator's CA after a rotation or a reinstall. The sidecar reads it from an annotation."""
        outdated = [pod for pod in pods if pod.operator_ca != self._ca and not pod.all_ended]
        annotations = {names.OPERATOR_CA_ANNOTATION: self._ca}
        await for_each(outdated, lambda pod: self.patch(pod, annotations=annotations))
