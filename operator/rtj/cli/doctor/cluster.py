"""The checks of the cluster and of rtj's installation: version, CRDs, operator, webhooks, permissions and GPUs.

`run_checks` fetches everything, and then goes on to the manifest's jobs. An argument of None stands for something that
the user may not read, and the check is then skipped.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import metadata
from typing import NamedTuple

from rtj.api import crd, history, names
from rtj.api.model import Json
from rtj.api.units import Amounts, amounts_in, describe_amount
from rtj.cli.doctor import dry_runs
from rtj.cli.doctor.job import JobChecker, dry_run
from rtj.cli.doctor.manifests import ManifestFiles
from rtj.cli.doctor.results import CheckResult, CheckSection, failed, ok, skipped, warning
from rtj.cli.installation import USUAL_NAMESPACE, ChartValues, find_operators, list_if_allowed
from rtj.kube.protocol import JOBS, NODES, PODS
from rtj.kube.sync_client import SyncClient
from rtj.text import clause, listing, plural

OLDEST_KUBERNETES = (1, 29)
_INSTALL = f"Install the chart: helm install rtj charts/rtj -n {USUAL_NAMESPACE} --create-namespace"
_APPLY_CRDS = "Helm does not upgrade them: kubectl apply -f crds/"
_ACCELERATORS = ("nvidia.com/gpu", "amd.com/gpu", "aws.amazon.com/neuron", "google.com/tpu")

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


class Permission(NamedTuple):
    """Something that the user must be allowed to do, and the command that needs it."""

    verb: str
    group: str
    resource: str
    purpose: str


PERMISSIONS = (
    Permission("get", names.GROUP, names.PLURAL, "rtj status"),
    Permission("list", names.GROUP, names.PLURAL, "rtj nodes"),
    Permission("watch", names.GROUP, names.PLURAL, "rtj status --watch"),
    Permission("create", names.GROUP, names.PLURAL, "applying a job"),
    Permission("patch", names.GROUP, names.PLURAL, "the commands that act on a job"),
    Permission("delete", names.GROUP, names.PLURAL, "deleting a job"),
    Permission("get", names.GROUP, history.PLURAL, "a full rtj report"),
    Permission("list", "", "pods", "rtj logs"),
    Permission("get", "", "pods/log", "rtj logs"),
    Permission("list", "", "events", "a job's events"),
)


def check_version(version: Json | None) -> CheckResult:
    match = re.match(r"v?(\d+)\.(\d+)", name := str((version or {}).get("gitVersion", "")))
    if match is None:
        return skipped("The API server does not report its version.")
    if (int(match[1]), int(match[2])) < OLDEST_KUBERNETES:
        oldest = ".".join(map(str, OLDEST_KUBERNETES))
        return failed(f"Kubernetes {name} is too old for native sidecars.", f"Upgrade it to {oldest} or newer.")
    return ok(f"Kubernetes {name}.")


def check_crds(served: Collection[str], openapi: Json | None) -> Iterator[CheckResult]:
    """Compare the served schemas with this release's. Every user may read the OpenAPI schemas, but few the CRDs."""
    if not served:
        yield failed("The cluster does not know rtj's kinds.", _INSTALL)
        return
    schemas = (openapi or {}).get("components", {}).get("schemas", {})
    for resource, define in crd.DEFINITIONS.items():
        name, spec = f"{resource}.{names.GROUP}", define()["spec"]
        theirs = next((each for key, each in schemas.items() if key.endswith(f".{spec['names']['kind']}")), None)
        if resource not in served:
            yield failed(f"{name} is missing.", _APPLY_CRDS)
        elif theirs is None:
            yield skipped(f"{name} is there, but its schema can't be read.")
        elif missing := list(_missing_fields(spec["versions"][0]["schema"]["openAPIV3Schema"], theirs)):
            yield failed(f"{name} is older than this rtj command: it lacks {listing(missing)}.", _APPLY_CRDS)
        else:
            yield ok(f"{name} is current.")


def check_operator(operators: Sequence[Json] | None, pods: Sequence[Json], own_version: str) -> Iterator[CheckResult]:
    if operators is None:
        yield skipped("You may not read its Deployment. If the webhooks answer, it runs.")
    elif not operators:
        yield failed("There is no operator.", _INSTALL)
    for deployment in operators or ():
        namespace = deployment["metadata"]["namespace"]
        version = deployment["metadata"].get("labels", {}).get("app.kubernetes.io/version", own_version)
        if deployment["spec"].get("replicas") == 0:
            yield failed("It is scaled to 0.", f"Start it: kubectl scale -n {namespace} deployment/rtj --replicas=2")
        elif not deployment.get("status", {}).get("readyReplicas"):
            why = next(filter(None, map(_why_not_ready, (*pods, deployment))), "")
            remedy = f"See why: kubectl describe -n {namespace} pods; kubectl logs -n {namespace} deployment/rtj"
            yield failed(f"It is not ready{why and f' ({clause(why)})'}.", remedy)
        elif _lacks_leader(pods):
            remedy = f"If that lasts, see why: kubectl logs -n {namespace} -l {names.OPERATOR_SELECTOR} --prefix"
            yield warning("Its pods are up, but none leads, so no job is managed.", remedy)
        elif version != own_version:
            yield warning(f"It is version {version}, and this command is {own_version}.", "Upgrade the older one.")
        else:
            yield ok(f"Version {version} is ready, in the namespace {namespace}.")


def check_permissions(denied: Sequence[Permission], namespace: str) -> CheckResult:
    if not denied:
        return ok(f"You may use every command in the namespace {namespace}.")
    operations = listing([f"{each.verb} {each.resource}" for each in denied])
    purposes = listing(list(dict.fromkeys(each.purpose for each in denied)))
    return warning(
        f"In the namespace {namespace} you may not {operations}, which rules out {purposes}.",
        "Pass another with -n, or ask an administrator to bind you to the role edit there.",
    )


def check_nodes(nodes: Sequence[Json] | None) -> Iterator[CheckResult]:
    if nodes is None:
        yield skipped("You may not list nodes.")
        return
    devices = {node["metadata"]["name"]: _accelerators(node, "capacity") for node in nodes}
    equipped = [node for node in nodes if devices[node["metadata"]["name"]]]
    if not equipped:
        remedy = "Install the device plugin, unless you train on CPUs or an autoscaler adds the nodes."
        yield warning(f"None of the {plural(len(nodes), 'node')} has a GPU or another accelerator.", remedy)
        return
    problems = {node["metadata"]["name"]: problem for node in equipped if (problem := _problem_of(node))}
    if usable := [each for name, each in devices.items() if each and name not in problems]:
        total = [describe_amount(name, amount) for name, amount in sum(usable, Amounts()).items()]
        yield ok(f"{listing(total)} on {plural(len(usable), 'ready node')}.")
    if problems:
        unusable = listing([f"{name} {problem}" for name, problem in problems.items()])
        yield warning(f"{unusable}.", "See why: kubectl describe node NAME")


def _missing_fields(ours: Json, theirs: Json, path: str = "") -> Iterator[str]:
    """Yield the paths of the fields that the schema `ours` has and `theirs` lacks."""
    if "items" in ours:
        yield from _missing_fields(ours["items"], theirs.get("items", {}), path)
    if theirs.get("x-kubernetes-preserve-unknown-fields"):
        return
    for name, child in ours.get("properties", {}).items():
        if name not in theirs.get("properties", {}):
            yield path + name
        elif path or name != "metadata":  # the API server puts its own schema there
            yield from _missing_fields(child, theirs["properties"][name], f"{path}{name}.")


def _lacks_leader(pods: Sequence[Json]) -> bool:
    """Return whether all pods are standbys. Readiness can't show that, since a standby is ready too."""
    roles = {pod["metadata"].get("labels", {}).get(names.ROLE_LABEL) for pod in pods}
    return roles == {names.STANDBY}


def _why_not_ready(body: Json) -> str | None:
    """Return the reason that a pod's or a Deployment's status gives for not running, if any."""
    status = body.get("status", {})
    states = [each.get("state", {}).get("waiting") for each in status.get("containerStatuses", ())]
    bad = (("PodScheduled", "False"), ("ReplicaFailure", "True"))
    states += [each for each in status.get("conditions", ()) if (each["type"], each["status"]) in bad]
    return next((": ".join(filter(None, map(each.get, ("reason", "message")))) for each in states if each), None)


def _accelerators(node: Json, field: str) -> Amounts:
    amounts = amounts_in(node.get("status", {}).get(field))
    return +Amounts({name: amounts[name] for name in amounts if name in _ACCELERATORS or "nvidia.com/mig-" in name})


def _problem_of(node: Json) -> str | None:
    conditions: Mapping[str, str] = {each["type"]: each["status"] for each in node["status"].get("conditions", ())}
    if conditions.get("Ready") != "True":
        return "is not ready"
    if node.get("spec", {}).get("unschedulable"):
        return "is cordoned"
    lost = _accelerators(node, "capacity") - _accelerators(node, "allocatable")
    return next((f"has lost {describe_amount(name, amount)}" for name, amount in lost.items()), None)


def run_checks(cluster: SyncClient, manifest: ManifestFiles | None, given_namespace: str | None) -> list[CheckSection]:
    """Return a section for the cluster, and one for each job in `manifest`."""
    namespace = (
        given_namespace or (manifest and manifest.jobs[0].body["metadata"].get("namespace")) or cluster.namespace
    )
    version = cluster.find("/version")
    served = [each["name"] for each in (cluster.find(f"/apis/{names.API_VERSION}") or {}).get("resources", ())]
    schemas = cluster.find(f"/openapi/v3/apis/{names.API_VERSION}")
    operators, nodes = find_operators(cluster), list_if_allowed(cluster, NODES)
    operator_pods = [
        pod
        for each in operators or ()
        for path in [cluster.within(PODS, namespace=each["metadata"]["namespace"])]
        for pod in list_if_allowed(cluster, path, labelSelector=names.OPERATOR_SELECTOR) or ()
    ]
    denied = [permission for permission in PERMISSIONS if not _is_allowed(cluster, permission, namespace)]
    checks = {
        "version": [check_version(version)],
        "CRDs": [*check_crds(served, schemas)],
        "operator": [*check_operator(operators, operator_pods, metadata.version("rtj"))],
        "webhooks": _check_webhooks(cluster, namespace) if served else [skipped("rtj is not installed.")],
        "rights": [check_permissions(denied, namespace)],
        "GPUs": [*check_nodes(nodes)],
    }
    sections = [CheckSection(f"Cluster {cluster.context or cluster.server}", checks)]
    if manifest:
        checker = JobChecker(cluster, manifest, given_namespace, ChartValues.of(operators), nodes)
        sections += [checker.check(job) for job in manifest.jobs]
    return sections


def _check_webhooks(cluster: SyncClient, namespace: str) -> list[CheckResult]:
    """Send each webhook a dry run that it must change or refuse. They fail open, so nothing else shows them down."""
    job_answer = dry_run(cluster, "POST", cluster.within(JOBS, namespace=namespace), dry_runs.BAD_JOB)
    pod_answer = dry_run(cluster, "POST", cluster.within(PODS, namespace=namespace), dry_runs.INJECTED_POD)
    return dry_runs.check_webhooks(job_answer, pod_answer, namespace)


def _is_allowed(cluster: SyncClient, permission: Permission, namespace: str) -> bool:
    resource, _, subresource = permission.resource.partition("/")
    asked = {"namespace": namespace, "verb": permission.verb, "group": permission.group, "resource": resource}
    review = {"spec": {"resourceAttributes": {**asked, "subresource": subresource}}}
    return bool(cluster.request("POST", _REVIEWS, review)["status"]["allowed"])
