"""The admission webhooks: `JobValidator` refuses a bad job, and `SidecarInjector` adds the sidecar to labelled pods.

Every replica answers them. Both fail open, so that nothing is blocked while the operator is down.
"""

import base64
import hmac
import json
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from aiohttp import web

from rtj.api import names
from rtj.api.model import Json
from rtj.cluster.injected import group_key, owner_of
from rtj.cluster.jobs import Job
from rtj.cluster.sidecar_image import image_for_injected_group
from rtj.control.cache import InjectedGroups
from rtj.control.pod_writer import PodGroups, explain_refusal
from rtj.kube import protocol
from rtj.kube.async_client import AsyncClient
from rtj.kube.errors import ApiError
from rtj.manifests.injection import inject
from rtj.manifests.pod import build_pod
from rtj.manifests.sidecar import SidecarConfig
from rtj.manifests.validation import errors_at_apply, errors_in, warnings_about

log = logging.getLogger(__name__)

Handler = Callable[[web.Request], Awaitable[web.Response]]


def webhook(token: str, respond: Callable[[Json], Awaitable[Json]]) -> Handler:
    """Return an HTTP handler that unwraps an AdmissionReview for `respond`."""

    async def serve(request: web.Request) -> web.Response:
        # API servers present no credentials to webhooks by default, so the path is the secret.
        if not hmac.compare_digest(request.match_info["token"].encode(), token.encode()):
            raise web.HTTPUnauthorized
        review = await request.json()
        response = {"uid": review["request"]["uid"], **await respond(review["request"])}
        return web.json_response({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})

    return serve


class JobValidator:
    """Builds the job's pod and submits it as a dry run, so that the cluster's own rules and webhooks check it."""

    def __init__(
        self,
        api: AsyncClient,
        groups: PodGroups,
        sidecar: SidecarConfig,
        defaults: Json,
        namespaces: Sequence[str],
    ) -> None:
        self._api = api
        self._groups = groups
        self._sidecar = sidecar
        self._defaults = defaults
        self._namespaces = namespaces

    async def respond(self, request: Json) -> Json:
        errors, warnings = await self._validate(request["object"], request.get("oldObject"))
        response: Json = {"allowed": not errors, "warnings": warnings}
        if errors:
            response["status"] = {"code": 400, "message": "; ".join(errors)}
        return response

    def _with_effective_defaults(self, body: Json) -> Job:
        job = Job.from_json(body)
        if job.is_before_start:
            return Job.from_json({**body, "status": {**job.status.to_json(), "defaults": self._defaults}})
        return job

    async def _validate(self, body: Json, old: Json | None) -> tuple[list[str], list[str]]:
        """Return the errors and the warnings."""
        job = self._with_effective_defaults(body)
        if self._namespaces and job.namespace not in self._namespaces:
            unserved = f"{names.UNSERVED_NAMESPACE} {job.namespace}: add it to the chart's value namespaces"
            return ([], [unserved]) if old else ([unserved], [])
        if old and _validated_parts(job) == _validated_parts(self._with_effective_defaults(old)):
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
            path = protocol.within(job.namespace, protocol.PODS)
            await self._api.request("POST", path, pod, dryRun="All", fieldValidation="Strict")
        except ApiError as error:
            if explanation := explain_refusal(error):
                return [explanation], []
            warnings.append(f"the job's pods can't be created at present: {' '.join(error.message.split())}")
        try:
            await self._groups.dry_run(job)
        except (TypeError, AttributeError):  # the pod's dry run got no answer, or it would have named the value
            return ["spec.template has a value of the wrong type"], []
        except ApiError as error:
            if error.code in (400, 404, 422):
                return [error.message], []
            warnings.append(f"the job's PodGroup can't be created at present: {error.message}")
        return [], warnings


def _validated_parts(job: Job) -> object:
    spec = job.spec
    sizes = spec.elastic_policy, spec.spares, spec.run_policy.scheduling_policy
    return spec.template, spec.checkpoint, spec.launcher, spec.profiling, sizes, job.queue_labels


class SidecarInjector:
    def __init__(self, groups: InjectedGroups, sidecar: SidecarConfig) -> None:
        self._groups = groups
        self._sidecar = sidecar

    async def respond(self, request: Json) -> Json:
        try:
            group = self._groups.by_key.get(group_key(request["namespace"], owner_of(request["object"]["metadata"])))
            siblings = [each.pod for each in group.injected_pods.values()] if group else []
            sidecar = replace(self._sidecar, image=image_for_injected_group(siblings, self._sidecar.image))
            pod, warnings = inject(request["object"], sidecar, group.slow_nodes(time.time()) if group else ())
        except Exception:  # most likely a pod that the API server is about to refuse with a better message
            log.exception("A pod of namespace %s was left alone", request["namespace"])
            pod, warnings = None, []
        response: Json = {"allowed": True, "warnings": warnings}
        if pod:
            parts = {f"/metadata/{name}": pod["metadata"][name] for name in ("labels", "annotations")}
            patch = [
                {"op": "add", "path": path, "value": value} for path, value in {**parts, "/spec": pod["spec"]}.items()
            ]
            response |= {"patchType": "JSONPatch", "patch": base64.b64encode(json.dumps(patch).encode()).decode()}
        return response
