"""Keeps each job's PodGroup in line with its spec. None is watched, since most clusters have no such kind."""

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import Gang
from rtj.api.status import Phase
from rtj.api.units import Amounts
from rtj.cluster.jobs import Job
from rtj.control import kube
from rtj.manifests.groups import build_pod_group

_PROJECTS = {Gang.VOLCANO: "Volcano", Gang.SCHEDULER_PLUGINS: "scheduler-plugins"}


class PodGroups:
    def __init__(self, api: kube.Kube, sidecar_requests: Amounts) -> None:
        self._api = api
        self._sidecar_requests = sidecar_requests
        self._written: dict[str, Json | None] = {}  # by job uid; None once it is deleted

    def forget(self, job_uid: str) -> None:
        self._written.pop(job_uid, None)

    async def follow(self, job: Job, for_new_pods: bool) -> None:
        """An idle group would hold on to its place in a queue. New pods need theirs, whoever may have deleted it."""
        if job.spec.gang is None and not self._written.get(job.uid):
            return
        is_idle = job.status.is_over or job.status.phase is Phase.SUSPENDED or job.deleting
        wanted = None if is_idle else build_pod_group(job, self._sidecar_requests)
        if job.uid in self._written and wanted == self._written[job.uid] and not for_new_pods:
            return
        written = self._written.get(job.uid)
        old = Gang(written["apiVersion"]) if written else job.spec.gang
        if old and (wanted is None or wanted["apiVersion"] != old.value):
            await self._delete(job, old)
        if wanted:
            await self._apply(job, wanted)
        self._written[job.uid] = wanted

    async def try_out(self, job: Job) -> None:
        if wanted := build_pod_group(job, self._sidecar_requests):
            await self._apply(job, wanted, dryRun="All")

    async def _apply(self, job: Job, body: Json, **query: str) -> None:
        gang = Gang(body["apiVersion"])
        try:
            await self._api.apply(_path(job, gang), body, **query)
        except kube.ApiError as error:
            missing = f"{_PROJECTS[gang]} is not installed: the cluster has no PodGroup of {gang.value}"
            cause = missing if error.code == 404 else error.message
            raise kube.ApiError(error.code, {"message": f"spec.runPolicy.schedulingPolicy: {cause}"}) from error

    async def _delete(self, job: Job, gang: Gang) -> None:
        try:
            await self._api.request("DELETE", _path(job, gang))
        except kube.ApiError as error:
            if error.code != 404:
                raise


def _path(job: Job, gang: Gang) -> str:
    return kube.within(job.namespace, f"/apis/{gang.value}/podgroups", names.group_name(job.name, job.uid))
