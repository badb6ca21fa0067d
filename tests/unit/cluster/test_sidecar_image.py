"""Which sidecar image a new pod gets."""

from dataclasses import replace

import pytest

from rtj.api import names
from rtj.api.status import JobStatus, Phase
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.cluster.sidecar_image import conflicting_images, image_for_injected_group, image_for_job
from tests.unit.control.bodies import job

OLD, NEW, DIGEST = "example.com/rtj:1", "example.com/rtj:2", "@sha256:abc"


def pod(image, created_at=0, **fields):
    return Pod("a", "pod", "uid", "gpt", 0, 1, "", created_at, sidecar_image=image, **fields)


def terminating(image, created_at=0):
    return pod(image, created_at, kill_time=100)


@pytest.mark.parametrize(
    ("phase", "pinned", "pods", "image"),
    [
        pytest.param(None, None, [], NEW, id="new"),
        pytest.param(Phase.RUNNING, None, [pod(OLD)], OLD, id="started by an operator that did not pin"),
        pytest.param(Phase.RESTARTING, OLD, [], OLD, id="lost all its pods"),
        pytest.param(Phase.RESTARTING, None, [terminating(OLD)], OLD, id="no pin, and all pods are evicted"),
        pytest.param(Phase.RESTARTING, None, [pod(OLD, all_ended=True)], OLD, id="no pin, and all pods have failed"),
        pytest.param(Phase.RESTARTING, None, [], NEW, id="no pin and no pods"),
        pytest.param(Phase.RUNNING, NEW, [pod(OLD)], OLD, id="the pods outweigh the pin"),
        pytest.param(Phase.RUNNING, None, [pod(NEW, 2), pod(OLD, 1)], OLD, id="the oldest pod decides"),
        pytest.param(Phase.SUSPENDED, OLD, [], NEW, id="resumed"),
        pytest.param(Phase.SUSPENDED, OLD, [terminating(OLD)], NEW, id="resumed while its pods terminate"),
        pytest.param(Phase.SUSPENDED, OLD, [pod(OLD)], OLD, id="resumed before its pods were deleted"),
        pytest.param(Phase.PENDING, NEW, [terminating(OLD)], NEW, id="resumed, with no new pod yet"),
        pytest.param(Phase.PENDING, None, [terminating(OLD), pod(NEW, 1)], NEW, id="resumed, with the pin pruned"),
        pytest.param(Phase.PENDING, None, [terminating(OLD), terminating(NEW, 1)], NEW, id="resumed, then evicted"),
        pytest.param(Phase.RUNNING, OLD, [pod(OLD), pod(OLD + DIGEST, 1)], OLD + DIGEST, id="one pod has pulled"),
        pytest.param(Phase.RUNNING, OLD + DIGEST, [pod(OLD)], OLD + DIGEST, id="only the pin has the digest"),
        pytest.param(Phase.RUNNING, NEW + DIGEST, [pod(OLD)], OLD, id="the digest of another tag"),
    ],
)
def test_the_image_of_a_jobs_next_pod(phase, pinned, pods, image):
    status = JobStatus(phase=phase, sidecar_image=pinned)

    assert image_for_job(replace(Job.from_json(job("gpt")), status=status), pods, NEW) == image


def test_an_injected_pod_gets_the_image_of_its_group():
    groups = [], [pod(OLD)], [terminating(OLD)], [pod(OLD, all_ended=True), pod(NEW, 1)]

    assert [image_for_injected_group(pods, NEW) for pods in groups] == [NEW, OLD, OLD, NEW]


@pytest.mark.parametrize(
    ("pods", "conflict"),
    [
        ([pod(OLD), pod(OLD + DIGEST), terminating(NEW)], []),
        ([pod(OLD), pod(NEW)], [OLD, NEW]),
        ([pod(OLD), pod(OLD + DIGEST), pod(f"{OLD}@sha256:def")], [OLD + DIGEST, f"{OLD}@sha256:def"]),
    ],
)
def test_pods_of_two_releases_are_noticed(pods, conflict):
    assert conflicting_images(pods) == conflict


def image_read_from(in_spec, asked_for=None, image_id="", pull_policy="Always", runtime="containerd"):
    metadata = {"namespace": "a", "name": "pod", "uid": "uid", "creationTimestamp": "2026-01-01T00:00:00Z"}
    metadata["annotations"] = {names.SIDECAR_IMAGE_ANNOTATION: asked_for} if asked_for else {}
    sidecar = {"name": names.SIDECAR_CONTAINER, "image": in_spec, "imagePullPolicy": pull_policy}
    spec = {"initContainers": [{"name": "istio-proxy", "image": "istio"}, sidecar]}
    running = {"name": names.SIDECAR_CONTAINER, "imageID": image_id, "containerID": f"{runtime}://123"}
    status = {"initContainerStatuses": [running]}
    return Pod.of_job({"metadata": metadata, "spec": spec, "status": status}, "gpt", 0, 1).sidecar_image


def test_a_name_that_a_webhook_rewrote_is_not_offered_to_it_again():
    mirrored = f"mirror.corp/{OLD}"

    assert image_read_from(mirrored, asked_for=OLD, image_id=f"mirror.corp/example.com/rtj{DIGEST}") == OLD
    assert image_read_from(mirrored) == mirrored  # a pod without the annotation says no more


@pytest.mark.parametrize(
    ("image", "image_id", "is_pinned"),
    [
        (OLD, f"example.com/rtj{DIGEST}", True),
        ("rtj:0.1.0", f"docker.io/library/rtj{DIGEST}", True),
        ("rtj", f"docker-pullable://rtj{DIGEST}", True),
        ("localhost:5000/rtj:1", f"localhost:5000/rtj{DIGEST}", True),
        ("localhost:5000/rtj", f"localhost:5001/rtj{DIGEST}", False),
        ("rtj:0.1.0", f"docker.io/library/import-2026-01-01{DIGEST}", False),  # kind load
        ("rtj:0.1.0", "sha256:abc", False),
        (OLD, "", False),
        (f"{OLD}@sha256:def", f"example.com/rtj{DIGEST}", False),
    ],
)
def test_a_tag_gets_the_digest_that_the_node_pulled_from_its_repository(image, image_id, is_pinned):
    assert image_read_from(image, image_id=image_id) == (image + DIGEST if is_pinned else image)


def test_an_image_that_may_not_be_pulled_gets_no_digest():
    assert image_read_from(OLD, image_id=f"example.com/rtj{DIGEST}", pull_policy="Never") == OLD


def test_a_digest_that_may_be_of_one_architecture_is_not_pinned():
    assert image_read_from(OLD, image_id=f"example.com/rtj{DIGEST}", runtime="cri-o") == OLD
