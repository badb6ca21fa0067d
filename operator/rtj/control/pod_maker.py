"""Creates a job's pods, after what they need, and remembers the API server's refusals."""

import re
import time
from dataclasses import dataclass

from rtj.cluster.jobs import Job
from rtj.control import kube
from rtj.control.cache import Cache
from rtj.control.events import Events
from rtj.control.network_policies import NetworkPolicies
from rtj.control.pod_groups import PodGroups
from rtj.manifests.pod import build_pod
from rtj.manifests.review import errors_in
from rtj.manifests.sidecar import Sidecar
from rtj.policy.decision import Event, NewPod

_REFUSAL_SECONDS = 5.0
_UNDECODABLE = "cannot be handled as a Pod: "


def explain_refusal(error: kube.ApiError) -> str | None:
    """Put the refusal of a pod in terms of the job's template. Return None if the template is not what is wrong."""
    if error.code == 422 and error.causes:
        return "; ".join(f"spec.template.{cause.get('field', 'spec')}: {cause['message']}" for cause in error.causes)
    if error.code == 400 and _UNDECODABLE in error.message:
        detail = error.message.partition(_UNDECODABLE)[2].removeprefix("strict decoding error: ")
        renamed, count = re.subn(r'field "', 'field "spec.template.', detail)
        return renamed if count else f"spec.template: {detail}"
    return None


@dataclass(frozen=True)
class Refusal:
    """The API server's answer to the last pod. No other is asked for until `retry_at`."""

    retry_at: float
    message: str
    is_invalid: bool  # the job itself is what is wrong


class PodMaker:
    def __init__(
        self,
        api: kube.Kube,
        cache: Cache,
        events: Events,
        groups: PodGroups,
        policies: NetworkPolicies,
        sidecar: Sidecar,
    ) -> None:
        self._api, self._cache, self._events = api, cache, events
        self._groups, self._policies, self._sidecar = groups, policies, sidecar
        self._refusals: dict[str, Refusal] = {}

    def refusal_of(self, job: Job) -> Refusal | None:
        return self._refusals.get(job.uid)

    def forget(self, job_uid: str) -> None:
        self._refusals.pop(job_uid, None)
        self._groups.forget(job_uid)
        self._policies.forget(job_uid)

    async def create(self, job: Job, pods: list[NewPod]) -> None:
        """Call this in each pass, also with no pods: the group and the policy follow the job."""
        self._refusals.pop(job.uid, None)
        made: dict[str, str] = {}
        try:
            if pods and (errors := errors_in(job)):  # it was applied while the webhook was away
                self._refused(job, "; ".join(errors), invalid=True)
                return
            await self._policies.follow(job)
            await self._groups.follow(job, for_new_pods=bool(pods))
            # One first, so that a refusal is met once and not by every pod.
            if pods and await self._create_pod(job, pods[0], made):
                await kube.for_each(pods[1:], lambda new: self._create_pod(job, new, made))
        except (TypeError, AttributeError) as error:
            self._refused(job, f"spec.template is not a pod template: {error}", invalid=True)
        except kube.ApiError as error:
            if error.code >= 500 or error.code == 429:
                raise
            self._refused(job, error.message, invalid=False)
        finally:
            self._events.emit_for_pods(job, "Created", made)

    async def _create_pod(self, job: Job, new: NewPod, made: dict[str, str]) -> bool:
        body = build_pod(
            job, self._sidecar, new.name, new.node_rank, new.first_attempt, new.avoided_nodes, new.disliked_nodes
        )
        try:
            created = await self._api.request(
                "POST", kube.within(job.namespace, kube.PODS), body, fieldValidation="Strict"
            )
        except kube.ApiError as error:
            if error.code >= 500 or error.code == 429:
                raise
            explanation = explain_refusal(error)
            # A 409 is the pod of a request whose answer was lost: the watch will bring it.
            return self._refused(job, explanation or error.message, invalid=explanation is not None)
        self._cache.pods.put(created)
        made[created["metadata"]["uid"]] = new.name
        return True

    def _refused(self, job: Job, message: str, invalid: bool) -> bool:
        self._refusals[job.uid] = Refusal(time.time() + _REFUSAL_SECONDS, message, invalid)
        self._events.emit(job, Event("FailedCreate", message, warning=True))
        return False
