"""Gives each job its NetworkPolicy, before its first pod. It goes with the job."""

from collections.abc import Sequence

from rtj.api.model import Json
from rtj.cluster.jobs import Job
from rtj.control import kube
from rtj.manifests.network_policy import API_VERSION, build_network_policy

_POLICIES = f"/apis/{API_VERSION}/networkpolicies"


class NetworkPolicies:
    def __init__(self, api: kube.Kube, extra_ingress: Sequence[Json] | None) -> None:
        """With None, there are no policies."""
        self._api, self._extra_ingress = api, extra_ingress
        self._written: set[str] = set()

    def forget(self, job_uid: str) -> None:
        self._written.discard(job_uid)

    async def follow(self, job: Job) -> None:
        if self._extra_ingress is None or job.uid in self._written or job.status.is_over or job.deleting:
            return
        body = build_network_policy(job, self._extra_ingress)
        try:
            await self._api.apply(kube.within(job.namespace, _POLICIES, body["metadata"]["name"]), body)
        except kube.ApiError as error:
            message = f"the job's NetworkPolicy can't be written: {error.message}"
            raise kube.ApiError(error.code, {"message": message}) from error
        self._written.add(job.uid)
