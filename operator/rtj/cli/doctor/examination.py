"""Fetches what the checks of the installation need. Whatever it sends is a dry run or a question."""

from importlib import metadata

from rtj.api import names
from rtj.cli.doctor import installation, trials
from rtj.cli.doctor.applying import Applying, try_out
from rtj.cli.doctor.findings import Finding, Section, skipped
from rtj.cli.doctor.installation import RIGHTS, Right
from rtj.cli.doctor.manifests import Manifest
from rtj.cli.installation import Values, find_operators, items_or_none
from rtj.kube.protocol import JOBS, NODES, PODS
from rtj.kube.sync_client import SyncClient

_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"


def examine(cluster: SyncClient, manifest: Manifest | None, given_namespace: str | None) -> list[Section]:
    namespace = (
        given_namespace or (manifest and manifest.jobs[0].body["metadata"].get("namespace")) or cluster.namespace
    )
    version = cluster.find("/version")
    served = [each["name"] for each in (cluster.find(f"/apis/{names.API_VERSION}") or {}).get("resources", ())]
    schemas = cluster.find(f"/openapi/v3/apis/{names.API_VERSION}")
    operators, nodes = find_operators(cluster), items_or_none(cluster, NODES)
    operator_pods = [
        pod
        for each in operators or ()
        for path in [cluster.within(PODS, namespace=each["metadata"]["namespace"])]
        for pod in items_or_none(cluster, path, labelSelector=names.OPERATOR_SELECTOR) or ()
    ]
    denied = [right for right in RIGHTS if not _may(cluster, right, namespace)]
    checks = {
        "version": [installation.check_version(version)],
        "CRDs": [*installation.check_definitions(served, schemas)],
        "operator": [*installation.check_operator(operators, operator_pods, metadata.version("rtj"))],
        "webhooks": _try_webhooks(cluster, namespace) if served else [skipped("rtj is not installed.")],
        "rights": [installation.check_rights(denied, namespace)],
        "GPUs": [*installation.check_nodes(nodes)],
    }
    sections = [Section(f"Cluster {cluster.context or cluster.server}", checks)]
    if manifest:
        applying = Applying(cluster, manifest, given_namespace, Values.of(operators), nodes)
        sections += [applying.examine(job) for job in manifest.jobs]
    return sections


def _try_webhooks(cluster: SyncClient, namespace: str) -> list[Finding]:
    """They fail open, so only what they do to a request shows that they answer."""
    job_answer = try_out(cluster, "POST", cluster.within(JOBS, namespace=namespace), trials.BAD_JOB)
    pod_answer = try_out(cluster, "POST", cluster.within(PODS, namespace=namespace), trials.GUEST)
    return trials.check_webhooks(job_answer, pod_answer, namespace)


def _may(cluster: SyncClient, right: Right, namespace: str) -> bool:
    resource, _, subresource = right.resource.partition("/")
    asked = {"namespace": namespace, "verb": right.verb, "group": right.group, "resource": resource}
    review = {"spec": {"resourceAttributes": {**asked, "subresource": subresource}}}
    return bool(cluster.request("POST", _REVIEWS, review)["status"]["allowed"])
