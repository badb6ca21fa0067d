from pathlib import Path

import pytest

from rtj.api import crd, names
from rtj.api.spec import JobSpec
from rtj.cluster.pods import Pod, PodTermination

REPOSITORY = Path(__file__).parents[3]


@pytest.mark.parametrize("folder", ["crds", "charts/rtj/crds"])
@pytest.mark.parametrize("plural", crd.DEFINITIONS)
def test_the_crds_are_current(folder, plural):
    assert (REPOSITORY / folder / f"{plural}.yaml").read_text() == crd.render(plural), "run `make crd`"


def test_every_field_has_a_description():
    def undescribed(schema, path):
        for name, child in schema.get("items", schema).get("properties", {}).items():
            if not child.get("description"):
                yield f"{path}.{name}"
            yield from undescribed(child, f"{path}.{name}")

    root = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [*undescribed(root["spec"], "spec"), *undescribed(root["status"], "status")] == []


def spec_with(resources, **fields):
    containers = [{"name": "proxy"}, {"name": "trainer", "command": ["x"], "resources": resources}]
    return JobSpec.model_validate({"replicas": 1, "template": {"spec": {"containers": containers}}, **fields})


@pytest.mark.parametrize(
    ("resources", "ranks"),
    [
        ({"limits": {"nvidia.com/gpu": 8}}, 8),
        ({"requests": {"nvidia.com/gpu": "4"}, "limits": None}, 4),
        ({"limits": {"nvidia.com/gpu": 0, "aws.amazon.com/neuroncore": 32}}, 32),
        ({"limits": {"cpu": 64}}, 1),
        (None, 1),
    ],
)
def test_ranks_per_pod_follow_the_trainers_devices(resources, ranks):
    assert spec_with(resources).ranks_per_pod == ranks
    assert spec_with(resources, nprocPerNode=3).ranks_per_pod == 3


def test_the_template_hash_never_changes_or_an_upgrade_would_restart_every_job():
    assert spec_with(None).template_hash == spec_with(None, launcher={"warmStart": True}).template_hash == "bf408ea565"


def test_the_longest_pod_name_is_a_host_name():
    assert len(names.pod_name("x" * names.MAX_JOB_NAME_LENGTH, "uid", names.MAX_REPLICAS - 1, 10**6, 0)) == 63


def ended(name, code, reason="Error"):
    return {"name": name, "state": {"terminated": {"exitCode": code, "reason": reason}}}


@pytest.mark.parametrize(
    ("status", "termination"),
    [
        ({"phase": "Running", "containerStatuses": [{"name": "trainer"}, ended("proxy", 1)]}, None),
        (
            {"phase": "Running", "containerStatuses": [{"name": "proxy"}, ended("trainer", 137, "OOMKilled")]},
            PodTermination(137, "OOMKilled"),
        ),
        ({"phase": "Pending", "initContainerStatuses": [ended("rtj-sidecar", 1)]}, None),
        ({"phase": "Failed", "initContainerStatuses": [ended("fetch", 2)]}, PodTermination(2, "InitContainerError")),
        ({"phase": "Failed", "reason": "OutOfcpu", "message": "full"}, PodTermination(None, "OutOfcpu", "full")),
    ],
)
def test_a_pods_termination_is_read_from_its_status(status, termination):
    metadata = {
        "namespace": "ns",
        "name": "p",
        "uid": "u",
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "labels": {names.NODE_RANK_LABEL: "0", names.FIRST_ATTEMPT_LABEL: "1"},
        "ownerReferences": [{"kind": names.KIND, "uid": "job"}],
    }

    assert Pod.from_json({"metadata": metadata, "spec": {}, "status": status}).termination == termination
