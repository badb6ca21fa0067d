"""The checks of one job against the cluster: would it be admitted, and would its pods be created and fit?

`JobChecker` fetches what the checks need, and caches what all jobs of a manifest share. The checks of capacity and
quotas are at the end of this module; the others are in `manifests`, `dry_runs` and `references`.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from urllib.parse import quote

from rtj.api import names
from rtj.api.model import Json
from rtj.api.units import ONE, Amounts, amounts_in
from rtj.cli.doctor import dry_runs, manifests, references
from rtj.cli.doctor.manifests import ManifestFiles, ManifestObject
from rtj.cli.doctor.references import Absence, Reference
from rtj.cli.doctor.results import CheckOutcome, CheckResult, CheckSection, failed, ok, skipped, warning
from rtj.cli.installation import ChartValues, list_if_allowed
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import AUTOSCALERS, SCHEDULED_PODS_SELECTOR, NodeCapacity, requests_of
from rtj.kube.errors import ApiError, is_transient
from rtj.kube.protocol import JOBS, PODS
from rtj.kube.sync_client import SyncClient
from rtj.policy.observed_state import ObservedState, PolicySettings
from rtj.policy.scheduling import reasons
from rtj.policy.scheduling.reasons import measure_fit
from rtj.text import plural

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

_QUOTA_REMEDY = "Raise the quota, free some of it, or ask for less."


def dry_run(cluster: SyncClient, method: str, path: str, body: Json) -> dry_runs.DryRunResult:
    """Send a request as a strict dry run. Return the object, or the error if the cluster refuses it."""
    try:
        return cluster.request(method, path, body, dryRun="All", fieldValidation="Strict")
    except ApiError as error:
        if error.code == 401 or is_transient(error):
            raise
        return error


class JobChecker:
    """Checks the jobs of one manifest."""

    def __init__(
        self,
        cluster: SyncClient,
        manifest: ManifestFiles,
        namespace: str | None,
        values: ChartValues,
        nodes: list[Json] | None,
    ) -> None:
        self._cluster, self._manifest, self._given_namespace = cluster, manifest, namespace
        self._values, self._nodes = values, nodes

    def check(self, entry: ManifestObject) -> CheckSection:
        section = CheckSection(f"{entry.document.title} ({entry.place})", {})
        checks, namespace = section.checks, self._namespace_of(entry)
        checks["manifest"] = found = [*manifests.check_document(entry, self._given_namespace)]
        if _has_failed(found):
            return section
        name = entry.body["metadata"].get("name")
        stored = self._cluster.find(self._cluster.within(JOBS, name, namespace=namespace)) if name else None
        found += [self._dry_run_job(entry, namespace, exists=stored is not None), *manifests.check_stored(stored)]
        try:
            job = manifests.job_of(entry, namespace, self._values.job_defaults)
            found += manifests.check_spec(job, reported=" ".join(each.message for each in found))
            checks.update(self._check_pods(job, is_refused=_has_failed(found)))
        except (TypeError, AttributeError, LookupError, ValueError) as error:  # a field of the wrong type
            if not _has_failed(found):
                found.append(
                    failed(f"It is not a valid job: {manifests.describe_error(error)}.", "Correct the manifest.")
                )
            checks["the rest"] = [skipped("Those checks need a valid manifest.")]
        return section

    def _namespace_of(self, entry: ManifestObject) -> str:
        return str(entry.body["metadata"].get("namespace") or self._cluster.namespace)

    def _dry_run_job(self, entry: ManifestObject, namespace: str, exists: bool) -> CheckResult:
        name = [entry.body["metadata"]["name"]] if exists else []
        path = self._cluster.within(JOBS, *name, namespace=namespace)
        answer = dry_run(self._cluster, "PATCH" if exists else "POST", path, entry.body)
        if isinstance(answer, ApiError) and answer.code == 404 and self._declared(Reference("Namespace", namespace)):
            return skipped(f"The cluster can try it only once the namespace {namespace} exists.")
        return dry_runs.check_job(answer, exists)

    def _check_pods(self, job: Job, is_refused: bool) -> Iterator[tuple[str, list[CheckResult]]]:
        cluster, namespace, pod = self._cluster, job.namespace, dry_runs.pod_of(job, self._values)
        wanted = dict.fromkeys([*references.needed_by(pod["spec"]), *references.pull_secrets_of(pod["spec"])])
        in_cluster = {each: self._look_up(each, namespace) for each in wanted}
        found = {each: self._as_applied(each, body, namespace) for each, body in in_cluster.items()}
        if not is_refused:
            answer = dry_run(cluster, "POST", cluster.within(PODS, namespace=namespace), pod)
            absent = [each.name for each, body in in_cluster.items() if Absence.MISSING is body or body != found[each]]
            yield "pods", [dry_runs.check_pod(answer, absent)]
            pod = pod if isinstance(answer, ApiError) else answer  # with the defaults of a LimitRange, and overhead
        yield "objects", [*references.check_objects(pod["spec"], found, namespace)]
        yield "claims", [*references.check_claims(job.spec, found, self._late_binders)]
        yield "checkpoints", [references.check_checkpoints(job.spec)]
        used, settings = self._used_by_others(job), self._values.settings
        yield "room", [check_room(job, pod["spec"], self._nodes, used, settings, self._autoscales)]
        quotas = list_if_allowed(cluster, cluster.within(_QUOTAS, namespace=namespace))
        selectors = {"labelSelector": f"{names.JOB_NAME_LABEL}={job.name}", "fieldSelector": SCHEDULED_PODS_SELECTOR}
        own = (
            quotas
            and not is_refused
            and list_if_allowed(cluster, cluster.within(PODS, namespace=namespace), **selectors)
        )
        yield "quota", [*check_quotas(job, pod["spec"], quotas, len(own or ()))]

    def _declared(self, reference: Reference, namespace: str | None = None) -> Json | None:
        """Return the object that `reference` names, if the manifest itself declares it."""
        for each in self._manifest.others:
            is_here = namespace is None or self._namespace_of(each) == namespace
            if is_here and Reference(each.body["kind"], each.body["metadata"].get("name", "")) == reference:
                return each.body
        return None

    def _as_applied(self, reference: Reference, stored: Json | Absence, namespace: str) -> Json | Absence:
        """Return the referenced object as it will be once the manifest is applied."""
        if reference.kind == references.CLAIM and not isinstance(stored, Absence):
            return stored  # applying can't change a claim's access modes
        return self._declared(reference, namespace if reference.kind in _IN_NAMESPACES else None) or stored

    def _look_up(self, reference: Reference, namespace: str) -> Json | Absence:
        cluster, (kind, name) = self._cluster, (reference.kind, reference.name)
        try:
            if kind == references.SECRET:  # list its metadata only, so that its data is never fetched
                path = cluster.within(_IN_NAMESPACES[kind], namespace=namespace)
                return {} if cluster.names(path, fieldSelector=f"metadata.name={name}") else Absence.MISSING
            if kind in _IN_THE_CLUSTER:
                return cluster.get(f"{_IN_THE_CLUSTER[kind]}/{quote(name, safe='')}")
            return cluster.get(cluster.within(_IN_NAMESPACES[kind], name, namespace=namespace))
        except ApiError as error:
            if error.code not in (400, 403, 404):
                raise
            return Absence.FORBIDDEN if error.code == 403 else Absence.MISSING

    def _used_by_others(self, job: Job) -> dict[str, Amounts] | None:
        """Return what all pods but the job's own request on each node, or None if the user may not list pods."""
        if self._pod_requests is None:
            return None
        used: dict[str, Amounts] = defaultdict(Amounts)
        for (node, owner), amounts in self._pod_requests.items():
            if owner != (job.namespace, job.name):
                used[node] += amounts
        return used

    @cached_property
    def _pod_requests(self) -> dict[tuple[str, tuple[str, str | None]], Amounts] | None:
        """Sum the pods' requests by node and job, page by page: a large cluster's pods would not fit in memory."""
        requests: dict[tuple[str, tuple[str, str | None]], Amounts] = defaultdict(Amounts)
        try:
            for pod in self._cluster.each(PODS, fieldSelector=SCHEDULED_PODS_SELECTOR) if self._nodes else ():
                owner = pod["metadata"]["namespace"], pod["metadata"].get("labels", {}).get(names.JOB_NAME_LABEL)
                requests[pod["spec"]["nodeName"], owner].update(requests_of(pod["spec"]), pods=ONE)
        except ApiError as error:
            if error.code != 403:
                raise
            return None
        return requests

    @cached_property
    def _autoscales(self) -> bool:
        configured = self._values.settings.autoscaler
        return any(self._cluster.find(path) for path in AUTOSCALERS) if configured is None else configured

    @cached_property
    def _late_binders(self) -> set[str]:
        """Return the storage classes that bind a claim only when its first pod is scheduled."""
        classes = list_if_allowed(self._cluster, _STORAGE_CLASSES) or ()
        return {each["metadata"]["name"] for each in classes if each.get("volumeBindingMode") == "WaitForFirstConsumer"}


def _has_failed(found: list[CheckResult]) -> bool:
    return any(each.verdict is CheckOutcome.FAILED for each in found)


def check_room(
    job: Job,
    pod_spec: Json,
    nodes: Sequence[Json] | None,
    used: Mapping[str, Amounts] | None,
    settings: PolicySettings,
    has_autoscaler: bool,
) -> CheckResult:
    """Check that the job's pods fit the nodes. `used` is what other pods request on each, if the user may see it."""
    if nodes is None:
        return skipped("You may not list nodes.")
    rooms = [replace(room, used=(used or {}).get(room.name, Amounts())) for room in map(NodeCapacity.from_json, nodes)]
    signalled = [room.name for room in rooms if settings.signals.classify(room.taints)]
    room = measure_fit(rooms, pod_spec, requests_of(pod_spec), own={}, avoided={}, signalled=signalled)
    observed, spec = ObservedState(job, (), 0.0, settings=settings), job.spec
    if room.places < spec.sizes[0]:
        reason, remedy = reasons.explain_poor_fit(observed, room, spec.sizes[0])
        if has_autoscaler:
            return warning(f"{reason.message} An autoscaler may yet add nodes.", remedy)
        return (failed if reason.name == reasons.NEVER_FITS else warning)(reason.message, remedy)
    counts = reasons.describe_fit(observed, room)
    if room.places < spec.replicas + spec.spares:
        pods = plural(min(room.places, spec.replicas), "pod")
        message = f"{counts} It would start with {pods}, and lack the rest."
        return warning(message, "Add nodes, or lower replicas or spares.")
    return ok(counts if used is not None else f"{counts} You may not see what other pods take of them.")


def check_quotas(job: Job, pod_spec: Json, quotas: Sequence[Json] | None, own_pods: int) -> Iterator[CheckResult]:
    """Check the tightest of the namespace's quotas. `own_pods` exist already, so the quotas count them as used."""
    if quotas is None:
        yield skipped("You may not list the namespace's quotas.")
        return
    charges, least, most = _charges(pod_spec), job.spec.sizes[0], job.spec.replicas + job.spec.spares
    limits = []
    for quota in (each for each in quotas if _applies(each["spec"], pod_spec)):
        hard, used = amounts_in(quota["spec"].get("hard")), amounts_in(quota.get("status", {}).get("used"))
        for key in sorted(hard.keys() & charges.keys()):
            ever = hard[key] // charges[key]
            now = min(ever, max(0, hard[key] - used[key]) // charges[key] + own_pods)
            limits.append((ever >= least, now, ever, f"The quota {quota['metadata']['name']}", key))
    if not limits:
        yield ok("No quota limits it.")
        return
    _, now, ever, quota_name, key = min(limits)
    if ever < least:
        yield failed(
            f"{quota_name} allows {ever} of the {plural(least, 'pod')} that it needs, by {key}.", _QUOTA_REMEDY
        )
    elif now < most:
        yield warning(f"{quota_name} has room for {now} of its {plural(most, 'pod')} now, by {key}.", _QUOTA_REMEDY)
    elif now == most and not job.spec.spares:
        message = f"{quota_name} has room for its {plural(most, 'pod')} and no more, by {key}."
        yield warning(message, "Allow one more, so that a replacement need not wait for the old pod to be gone.")
    else:
        yield ok(f"{quota_name} has room for {now} of its pods.")


def _charges(pod_spec: Json) -> Amounts:
    """Return what one pod counts against each key of a ResourceQuota."""

    def by_limits(part: Json) -> Json:
        return {**part, "resources": {"limits": (part.get("resources") or {}).get("limits")}}

    containers = {key: [*map(by_limits, pod_spec.get(key) or ())] for key in ("containers", "initContainers")}
    requests, limits = requests_of(pod_spec), requests_of({**by_limits(pod_spec), **containers})
    charges = Counter({"pods": ONE, "count/pods": ONE})
    charges.update({f"requests.{name}": amount for name, amount in requests.items()})
    charges.update({name: amount for name, amount in requests.items() if "/" not in name})
    charges.update({f"limits.{name}": amount for name, amount in limits.items() if "/" not in name})
    return +charges


def _applies(quota_spec: Json, pod_spec: Json) -> bool:
    """Return whether the quota's scopes match the pod. The sidecar has requests, so no pod is BestEffort."""
    priority, has_deadline = pod_spec.get("priorityClassName"), "activeDeadlineSeconds" in pod_spec
    traits = {"Terminating": has_deadline, "NotTerminating": not has_deadline, "NotBestEffort": True}
    traits["PriorityClass"] = bool(priority)

    def holds(term: Json) -> bool:
        if term["operator"] in ("In", "NotIn"):
            return bool(
                (term["scopeName"] == "PriorityClass" and priority in term["values"]) == (term["operator"] == "In")
            )
        return bool(traits.get(term["scopeName"], False) == (term["operator"] == "Exists"))

    terms = [{"scopeName": scope, "operator": "Exists"} for scope in quota_spec.get("scopes", ())]
    return all(map(holds, terms + quota_spec.get("scopeSelector", {}).get("matchExpressions", [])))
