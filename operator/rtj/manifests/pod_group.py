"""Makes a job's pods a group for Volcano, scheduler-plugins or Kueue: builds the PodGroup, and labels the pods."""

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import GangScheduler
from rtj.api.units import Amounts, as_quantity
from rtj.cluster.jobs import Job
from rtj.cluster.nodes import requests_of

_VOLCANO_ANNOTATION = "scheduling.k8s.io/group-name"
_SCHEDULER_PLUGINS_LABEL = "scheduling.x-k8s.io/pod-group"


def build_pod_group(job: Job, sidecar_requests: Amounts) -> Json | None:
    """Return the PodGroup, if the job needs one. `minMember` leaves out spares and an elastic job's optional pods."""
    gang, policy, pod_spec = job.spec.gang, job.spec.run_policy.scheduling_policy, job.spec.template["spec"]
    if gang is None or policy is None:
        return None
    members = min(policy.min_available or job.spec.sizes[0], job.spec.replicas)  # it may have been scaled down since
    needs = {name: as_quantity(members * each) for name, each in requests_of(pod_spec, sidecar_requests).items()}
    spec: Json = {"minMember": members, "minResources": policy.min_resources or needs}
    if gang is GangScheduler.VOLCANO:
        spec |= {"queue": policy.queue, "priorityClassName": policy.priority_class or pod_spec.get("priorityClassName")}
    else:
        spec["scheduleTimeoutSeconds"] = policy.schedule_timeout_seconds
    metadata = {
        "name": names.group_name(job.name, job.uid),
        "namespace": job.namespace,
        "labels": {names.JOB_NAME_LABEL: job.name},
        "ownerReferences": [job.owner_reference],
    }
    given = {key: value for key, value in spec.items() if value}
    return {"apiVersion": gang.value, "kind": "PodGroup", "metadata": metadata, "spec": given}


def join_groups(job: Job, labels: Json, annotations: Json, pod_spec: Json) -> None:
    """Edit a pod's labels, annotations and spec so that it belongs to the job's groups."""
    if job.spec.gang is GangScheduler.VOLCANO:
        annotations[_VOLCANO_ANNOTATION] = names.group_name(job.name, job.uid)
        pod_spec["schedulerName"] = pod_spec.get("schedulerName") or names.VOLCANO
    elif job.spec.gang is GangScheduler.SCHEDULER_PLUGINS:
        labels[_SCHEDULER_PLUGINS_LABEL] = names.group_name(job.name, job.uid)
    if group := job.status.scheduling.queue_group:
        labels.update({**group.labels, names.KUEUE_GROUP_LABEL: group.name})
        annotations[names.KUEUE_COUNT_ANNOTATION] = str(group.size)
        # Kueue would hash the affinity too, and take a replacement that avoids a node for another kind of pod.
        annotations[names.KUEUE_ROLE_ANNOTATION] = group.template_hash
