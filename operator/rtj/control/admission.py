"""The webhook that refuses a bad job at `kubectl apply`.

It builds the job's pod and has the API server check that in a dry run, so the verdict is the cluster's own.
"""

from collections.abc import Sequence

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.jobs import Job
from rtj.control import kube
from rtj.control.pod_groups import PodGroups
from rtj.control.pod_maker import explain_refusal
from rtj.manifests.pod import build_pod
from rtj.manifests.review import errors_at_apply, errors_in, warnings_about
from rtj.manifests.sidecar import Sidecar


class Admission:
    def __init__(
        self, api: kube.Kube, groups: PodGroups, sidecar: Sidecar, defaults: Json, namespaces: Sequence[str]
    ) -> None:
        self._api = api
        self._groups = groups
        self._sidecar = sidecar
        self._defaults = defaults
        self._namespaces = namespaces

    async def respond(self, request: Json) -> Json:
        errors, warnings = await self._judge(request["object"], request.get("oldObject"))
        response: Json = {"allowed": not errors, "warnings": warnings}
        if errors:
            response["status"] = {"code": 400, "message": "; ".join(errors)}
        return response

    def _as_it_would_run(self, body: Json) -> Job:
        job = Job.from_json(body)
        if job.takes_new_defaults:
            return Job.from_json({**body, "status": {**job.status.to_json(), "defaults": self._defaults}})
        return job

    async def _judge(self, body: Json, old: Json | None) -> tuple[list[str], list[str]]:
        job = self._as_it_would_run(body)
        if self._namespaces and job.namespace not in self._namespaces:
            unserved = f"{names.UNSERVED} {job.namespace}: add it to the chart's value namespaces"
            return ([], [unserved]) if old else ([unserved], [])
        if old and _judged_parts(job) == _judged_parts(self._as_it_would_run(old)):
            return [], []
        try:
            if errors := errors_in(job) + errors_at_apply(job):
                return errors, []
            warnings = warnings_about(job.spec)
            name = names.pod_name(job.name, job.uid, node_rank=0, first_attempt=0, retry=0)
            pod = build_pod(job, self._sidecar, name, node_rank=0, first_attempt=0)
        except (TypeError, AttributeError, LookupError):  # a value of the wrong type: the API server will name it
            pod, warnings = {"apiVersion": "v1", "kind": "Pod", **job.spec.template}, []
        try:
            path = kube.within(job.namespace, kube.PODS)
            await self._api.request("POST", path, pod, dryRun="All", fieldValidation="Strict")
        except kube.ApiError as error:
            if explanation := explain_refusal(error):
                return [explanation], []
            warnings.append(f"the job's pods can't be created at present: {' '.join(error.message.split())}")
        try:
            await self._groups.try_out(job)
        except (TypeError, AttributeError):  # the pod's dry run got no answer, or it would have named the value
            return ["spec.template has a value of the wrong type"], []
        except kube.ApiError as error:
            if error.code in (400, 404, 422):
                return [error.message], []
            warnings.append(f"the job's PodGroup can't be created at present: {error.message}")
        return [], warnings


def _judged_parts(job: Job) -> object:
    spec = job.spec
    sizes = spec.elastic_policy, spec.spares, spec.run_policy.scheduling_policy
    return spec.template, spec.checkpoint, spec.launcher, spec.profiling, sizes, job.queue_labels
