import pytest

from tests.unit.convert.converting import converted, load, pod_of, pytorch_job, refusal_of, roles_of


def with_metadata(**fields):
    job = pytorch_job()
    job["metadata"] |= fields
    return job


def test_a_job_read_back_from_a_cluster_loses_only_what_the_server_wrote():
    annotations = {"kubectl.kubernetes.io/last-applied-configuration": "{}"}
    job = with_metadata(uid="1", resourceVersion="2", generation=3, managedFields=[{}], annotations=annotations)
    result = converted(job | {"status": {"conditions": []}})
    assert result.job == converted(pytorch_job()).job
    result.warns()


@pytest.mark.parametrize(
    ("metadata", "warning"),
    [
        ({"ownerReferences": [{"kind": "Workflow"}]}, "ownerReferences is not carried over"),
        ({"finalizers": ["example.com/hold"]}, "finalizers is not carried over"),
        ({"name": None, "generateName": "gpt-"}, "use kubectl create"),
        ({"annotations": {"kueue.x-k8s.io/podset-required-topology": "rack"}}, "move it to the template's metadata"),
        ({"name": "g" * 64}, "metadata.name must be at most 63"),
        ({"labels": {"release": "{{ .Release.Name }}"}}, "convert the output of `helm template`"),
    ],
)
def test_metadata_that_does_not_carry_over_is_reported(metadata, warning):
    converted(with_metadata(**metadata)).warns(warning)


def test_a_job_needs_a_name():
    assert "PyTorchJob: metadata.name is missing" in refusal_of(with_metadata(name=None))


def test_a_control_character_in_the_name_does_not_break_the_output():
    assert converted(with_metadata(name="gpt\x1b\n")).job["metadata"]["name"] == "gpt\x1b\n"


def test_jobs_of_two_kinds_cannot_keep_one_name():
    result = converted(load("mpi_job")[0], with_metadata(name="allreduce"))
    result.warns("PyTorchJob allreduce: the MPIJob allreduce gets the same kind and name")
    converted(load("mpi_job")[0], with_metadata(name="allreduce", namespace="other")).warns()


def test_among_several_containers_the_one_that_trains_is_named_trainer():
    limit = {"resourceFieldRef": {"containerName": "pytorch", "resource": "limits.cpu"}}
    job = pytorch_job(env=[{"name": "CPUS", "valueFrom": limit}])
    for role in roles_of(job).values():
        pod_of(role)["containers"].insert(0, {"name": "proxy", "image": "envoy"})
    result = converted(job)
    assert [each["name"] for each in result.pod["containers"]] == ["proxy", "trainer"]
    assert result.env["CPUS"]["resourceFieldRef"]["containerName"] == "trainer"
    result.warns()


def test_a_guess_at_the_container_that_trains_is_reported():
    job = pytorch_job(name="first", command=["sh", "run.sh"], resources={})
    for role in roles_of(job).values():
        pod_of(role)["containers"].append({"name": "second", "image": "envoy"})
    converted(job).warns("the container first is taken to train")


@pytest.mark.parametrize(
    ("job", "problem"),
    [
        (pytorch_job(image=None), "the container pytorch needs an image"),
        (pytorch_job(volumeMounts=[{"name": "data", "mountPath": "/data"}]), "the template needs a volume named data"),
        (pytorch_job({"volumes": [{"name": "a"}]}, volumeMounts=[{"name": "a", "mountPath": "/rtj"}]), "needs /rtj"),
    ],
)
def test_what_apply_would_refuse_is_reported(job, problem):
    result = converted(job)
    result.warns(problem)
    assert "kubectl apply will refuse" in result.warnings[0]


def test_a_value_that_the_api_refuses_is_named():
    job = pytorch_job()
    job["spec"]["runPolicy"] = {"cleanPodPolicy": "Some"}
    converted(job).warns("spec.runPolicy.cleanPodPolicy: Input should be")
