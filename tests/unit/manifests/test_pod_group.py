from dataclasses import replace

import pytest

from rtj.api.policy_state import QueueGroup
from rtj.api.units import amounts_in
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.manifests.pod import build_pod
from rtj.manifests.pod_group import build_pod_group
from rtj.manifests.sidecar import SidecarConfig
from rtj.manifests.validation import errors_at_apply, errors_in

QUEUE = {"kueue.x-k8s.io/queue-name": "team"}
NODE_RANK = {"name": "INDEX", "valueFrom": {"fieldRef": {"fieldPath": "metadata.labels['rtj.dev/node-rank']"}}}


def job_with(policy=None, pod=(), labels=(), own_labels=(), env=(), **spec):
    trainer = {
        "name": "t",
        "command": ["x"],
        "env": list(env),
        "resources": {"limits": {"nvidia.com/gpu": 8, "cpu": 2}},
    }
    template = {"metadata": {"labels": dict(own_labels)}, "spec": {"containers": [trainer], **dict(pod)}}
    metadata = {"namespace": "ns", "name": "x" * 63, "uid": "u", "labels": dict(labels)}
    spec = {"replicas": 4, "template": template, "runPolicy": {"schedulingPolicy": policy}, **spec}
    return Job.from_json({"metadata": metadata, "spec": spec})


def pod_of(job):
    return build_pod(job, SidecarConfig("image", "url", "ca"), "pod", 0, 1)


def test_volcano_gets_the_smallest_size_without_spares():
    job = job_with({"queue": "q"}, {"priorityClassName": "high"}, spares=2, elasticPolicy={"minReplicas": 3})

    group, pod = build_pod_group(job, amounts_in({"cpu": "50m"})), pod_of(job)

    assert group["apiVersion"] == "scheduling.volcano.sh/v1beta1"
    assert group["spec"] == {
        "minMember": 3,
        "minResources": {"nvidia.com/gpu": "24", "cpu": "6150m"},
        "queue": "q",
        "priorityClassName": "high",
    }
    assert pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] == group["metadata"]["name"]
    assert pod["spec"]["schedulerName"] == "volcano"


def test_scheduler_plugins_get_a_label_and_the_users_figures():
    job = job_with({"scheduleTimeoutSeconds": 30, "minResources": {"cpu": 1}}, {"schedulerName": "coscheduler"})

    group, label = (
        build_pod_group(job, amounts_in({})),
        pod_of(job)["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"],
    )

    assert group["apiVersion"] == "scheduling.x-k8s.io/v1alpha1"
    assert group["spec"] == {"minMember": 4, "minResources": {"cpu": 1}, "scheduleTimeoutSeconds": 30}
    assert (label, len(label)) == (group["metadata"]["name"], 63)


def test_a_template_that_names_a_scheduler_and_no_policy_is_left_alone():
    job = job_with(pod={"schedulerName": "volcano"})

    assert build_pod_group(job, amounts_in({})) is None
    assert "scheduling.k8s.io/group-name" not in pod_of(job)["metadata"]["annotations"]


def test_a_queue_label_may_be_on_the_job_or_the_template_and_a_group_of_the_users_is_theirs():
    assert job_with(labels=QUEUE).queue_labels == job_with(own_labels=QUEUE).queue_labels == QUEUE
    assert job_with(own_labels={**QUEUE, "kueue.x-k8s.io/pod-group-name": "mine"}).queue_labels == {}


def test_a_kueue_pod_has_its_group_and_a_role_that_avoided_nodes_do_not_change():
    job = job_with(labels=QUEUE)
    status = job.status.model_copy(deep=True)
    status.scheduling.queue_group = QueueGroup(name="g", labels=QUEUE, size=4, template_hash=job.spec.template_hash)

    pod = pod_of(replace(job, status=status))

    metadata = pod["metadata"]
    assert metadata["labels"].items() >= {**QUEUE, "kueue.x-k8s.io/pod-group-name": "g"}.items()
    assert metadata["annotations"]["kueue.x-k8s.io/pod-group-total-count"] == "4"
    assert metadata["annotations"]["kueue.x-k8s.io/role-hash"] == job.spec.template_hash
    metadata.update(uid="p", creationTimestamp="2026-01-01T00:00:00Z")
    assert Pod.from_json(pod).queue_group == "g"


@pytest.mark.parametrize(
    ("job", "said"),
    [
        (job_with(labels=QUEUE, spares=1), "spec.spares can't work with a Kueue queue"),
        (job_with(own_labels=QUEUE, elasticPolicy={}), "spec.elasticPolicy can't work with a Kueue queue"),
        (job_with(env=[NODE_RANK], spares=1), "which INDEX would not follow"),
        (job_with({}), "needs spec.template.spec.schedulerName"),
        (job_with({"queue": "q"}, {"nodeName": "n"}), "bypasses the scheduler"),
        (job_with({"queue": "q"}, {"schedulerName": "default-scheduler"}), "queue is Volcano's"),
        (job_with({"priorityClass": "p"}, {"schedulerName": "co"}), "priorityClass is Volcano's"),
        (job_with({"queue": "q", "minAvailable": 2}), "a number of pods that can train: 4"),
        (job_with({"queue": "q", "minAvailable": 5}, elasticPolicy={}, spares=1), "that can train: from 1 to 4"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(job, said):
    [error] = errors_in(job) + errors_at_apply(job)

    assert said in error


@pytest.mark.parametrize(
    "job", [job_with(env=[NODE_RANK]), job_with({"scheduleTimeoutSeconds": 9}), job_with({"queue": "q"}, labels=QUEUE)]
)
def test_what_can_work_is_accepted(job):
    assert errors_in(job) + errors_at_apply(job) == []
