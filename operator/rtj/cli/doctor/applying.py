"""Fetches what the checks of a manifest's jobs need."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import quote

from rtj.api import names
from rtj.api.model import Json
from rtj.api.units import ONE, Amounts
from rtj.cli.doctor import capacity, references, review, trials
from rtj.cli.doctor.findings import Finding, Section, Verdict, failed, skipped
from rtj.cli.doctor.manifests import Entry, Manifest
from rtj.cli.doctor.references import Absence, Reference
from rtj.cli.installation import Values, items_or_none
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import AUTOSCALERS, SCHEDULED_PODS_SELECTOR, requests_of
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import JOBS, PODS
from rtj.kube.sync_client import SyncClient

_QUOTAS = "/api/v1/resourcequotas"
_STORAGE_CLASSES = "/apis/storage.k8s.io/v1/storageclasses"
_IN_NAMESPACES = {
    references.CLAIM: "/api/v1/persistentvolumeclaims",
    references.SECRET: "/api/v1/secrets",
    references.CONFIG_MAP: "/api/v1/configmaps",
    "ServiceAccount": "/api/v1/serviceaccounts",
}
_IN_THE_CLUSTER = {
    "PriorityClass": "/apis/scheduling.k8s.io/v1/priorityclasses",
    "RuntimeClass": "/apis/node.k8s.io/v1/runtimeclasses",
}


def try_out(cluster: SyncClient, method: str, path: str, body: Json) -> trials.Answer:
    try:
        return cluster.request(method, path, body, dryRun="All", fieldValidation="Strict")
    except ApiError as error:
        if error.code == 401 or is_transient(error):
            raise
        return error


class Applying:
    def __init__(
        self, cluster: SyncClient, manifest: Manifest, namespace: str | None, values: Values, nodes: list[Json] | None
    ) -> None:
        self._cluster, self._manifest, self._given_namespace = cluster, manifest, namespace
        self._values, self._nodes = values, nodes

    def examine(self, entry: Entry) -> Section:
        section = Section(f"{entry.document.title} ({entry.place})", {})
        checks, namespace = section.checks, self._namespace_of(entry)
        checks["manifest"] = found = [*review.check_document(entry, self._given_namespace)]
        if _has_failed(found):
            return section
        name = entry.body["metadata"].get("name")
        stored = self._cluster.find(self._cluster.within(JOBS, name, namespace=namespace)) if name else None
        found += [self._try_job(entry, namespace, exists=stored is not None), *review.check_stored(stored)]
        try:
            job = review.job_of(entry, namespace, self._values.job_defaults)
            found += review.check_spec(job, said=" ".join(each.message for each in found))
            checks.update(self._examine_pods(job, is_refused=_has_failed(found)))
        except (TypeError, AttributeError, LookupError, ValueError) as error:  # a field of the wrong type
            if not _has_failed(found):
                found.append(failed(f"It is no valid job: {review.gist_of(error)}.", "Correct the manifest."))
            checks["the rest"] = [skipped("Those checks need a valid manifest.")]
        return section

    def _namespace_of(self, entry: Entry) -> str:
        return str(entry.body["metadata"].get("namespace") or self._cluster.namespace)

    def _try_job(self, entry: Entry, namespace: str, exists: bool) -> Finding:
        name = [entry.body["metadata"]["name"]] if exists else []
        path = self._cluster.within(JOBS, *name, namespace=namespace)
        answer = try_out(self._cluster, "PATCH" if exists else "POST", path, entry.body)
        if isinstance(answer, ApiError) and answer.code == 404 and self._declared(Reference("Namespace", namespace)):
            return skipped(f"The cluster can try it only once the namespace {namespace} exists.")
        return trials.check_job(answer, exists)

    def _examine_pods(self, job: Job, is_refused: bool) -> Iterator[tuple[str, list[Finding]]]:
        cluster, namespace, pod = self._cluster, job.namespace, trials.pod_of(job, self._values)
        wanted = dict.fromkeys([*references.needed_by(pod["spec"]), *references.pull_secrets_of(pod["spec"])])
        in_cluster = {each: self._look_up(each, namespace) for each in wanted}
        found = {each: self._as_applied(each, body, namespace) for each, body in in_cluster.items()}
        if not is_refused:
            answer = try_out(cluster, "POST", cluster.within(PODS, namespace=namespace), pod)
            absent = [each.name for each, body in in_cluster.items() if Absence.MISSING is body or body != found[each]]
            yield "pods", [trials.check_pod(answer, absent)]
            pod = pod if isinstance(answer, ApiError) else answer  # with the defaults of a LimitRange, and overhead
        yield "objects", [*references.check_objects(pod["spec"], found, namespace)]
        yield "claims", [*references.check_claims(job.spec, found, self._late_binders)]
        yield "checkpoints", [references.check_checkpoints(job.spec)]
        used, settings = self._used_beside(job), self._values.settings
        yield "room", [capacity.check_room(job, pod["spec"], self._nodes, used, settings, self._autoscales)]
        quotas = items_or_none(cluster, cluster.within(_QUOTAS, namespace=namespace))
        selectors = {"labelSelector": f"{names.JOB_NAME_LABEL}={job.name}", "fieldSelector": SCHEDULED_PODS_SELECTOR}
        own = (
            quotas and not is_refused and items_or_none(cluster, cluster.within(PODS, namespace=namespace), **selectors)
        )
        yield "quota", [*capacity.check_quotas(job, pod["spec"], quotas, len(own or ()))]

    def _declared(self, reference: Reference, namespace: str | None = None) -> Json | None:
        for each in self._manifest.others:
            is_here = namespace is None or self._namespace_of(each) == namespace
            if is_here and Reference(each.body["kind"], each.body["metadata"].get("name", "")) == reference:
                return each.body
        return None

    def _as_applied(self, reference: Reference, stored: Json | Absence, namespace: str) -> Json | Absence:
        if reference.kind == references.CLAIM and not isinstance(stored, Absence):
            return stored  # its modes can't be changed
        return self._declared(reference, namespace if reference.kind in _IN_NAMESPACES else None) or stored

    def _look_up(self, reference: Reference, namespace: str) -> Json | Absence:
        cluster, (kind, name) = self._cluster, (reference.kind, reference.name)
        try:
            if kind == references.SECRET:  # by its name alone: what it holds is not needed here
                path = cluster.within(_IN_NAMESPACES[kind], namespace=namespace)
                return {} if cluster.names(path, fieldSelector=f"metadata.name={name}") else Absence.MISSING
            if kind in _IN_THE_CLUSTER:
                return cluster.get(f"{_IN_THE_CLUSTER[kind]}/{quote(name, safe='')}")
            return cluster.get(cluster.within(_IN_NAMESPACES[kind], name, namespace=namespace))
        except ApiError as error:
            if error.code not in (400, 403, 404):
                raise
            return Absence.FORBIDDEN if error.code == 403 else Absence.MISSING

    def _used_beside(self, job: Job) -> dict[str, Amounts] | None:
        if self._takings is None:
            return None
        used: dict[str, Amounts] = defaultdict(Amounts)
        for (node, owner), amounts in self._takings.items():
            if owner != (job.namespace, job.name):
                used[node] += amounts
        return used

    @cached_property
    def _takings(self) -> dict[tuple[str, tuple[str, str | None]], Amounts] | None:
        """What pods take, by node and job. A large cluster's pods would not fit in memory."""
        takings: dict[tuple[str, tuple[str, str | None]], Amounts] = defaultdict(Amounts)
        try:
            for pod in self._cluster.each(PODS, fieldSelector=SCHEDULED_PODS_SELECTOR) if self._nodes else ():
                owner = pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(names.JOB_NAME_LABEL)
                takings[pod["spec"]["nodeName"], owner].update(requests_of(pod["spec"]), pods=ONE)
        except ApiError as error:
            if error.code != 403:
                raise
            return None
        return takings

    @cached_property
    def _autoscales(self) -> bool:
        said = self._values.settings.autoscaler
        return any(self._cluster.find(path) for path in AUTOSCALERS) if said is None else said

    @cached_property
    def _late_binders(self) -> set[str]:
        classes = items_or_none(self._cluster, _STORAGE_CLASSES) or ()
        return {each["metadata"]["name"] for each in classes if each.get("volumeBindingMode") == "WaitForFirstConsumer"}


def _has_failed(found: list[Finding]) -> bool:
    return any(each.verdict is Verdict.FAILED for each in found)
