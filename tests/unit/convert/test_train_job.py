import pytest
import yaml

from rtj.convert import Source, convert
from tests.unit.convert.converting import GPU, container_of, converted, load, refusal_of, replicated_job

STEP = "trainer.kubeflow.org/trainjob-ancestor-step"
POD_PATCH = {"serviceAccountName": "sa", "containers": [{"name": "node", "env": [{"name": "HF_HOME", "value": "/hf"}]}]}
RUNTIME_PATCH = {"replicatedJobs": [{"name": "node", "template": {"spec": {"template": {"spec": POD_PATCH}}}}]}


@pytest.fixture
def runtime():
    return load("train_job")[0]


@pytest.fixture
def job():
    return load("train_job")[1]


def jobs_of(runtime):
    return runtime["spec"]["template"]["spec"]["replicatedJobs"]


def test_the_job_overrides_its_runtime_which_is_not_printed(runtime, job):
    result = converted(job, runtime)
    assert result.documents == [result.job] and result.job["metadata"] == {"name": "finetune"}
    assert result.spec.keys() == {"replicas", "template"} and result.spec["replicas"] == 4
    assert (result.trainer["image"], result.trainer["resources"]) == ("example.com/torch:2", {"limits": {GPU: 2}})
    assert result.env == {"NCCL_DEBUG": "INFO", "HF_HOME": "/cache"}
    result.warns()


def test_one_jobs_fields_do_not_reach_another_of_the_same_runtime(runtime, job):
    other = job | {"metadata": {"name": "other"}, "spec": {"runtimeRef": {"name": "torch"}}}
    second = converted(runtime, job, other).documents[1]["spec"]
    assert second["replicas"] == 1
    assert container_of(second) == container_of(jobs_of(runtime)[0]["template"]["spec"])


def test_the_runtime_may_be_in_another_file(runtime, job):
    conversion = convert([Source("job.yaml", yaml.dump(job)), Source("runtime.yaml", yaml.dump(runtime))])
    assert "example.com/torch:2" in conversion.text and conversion.warnings == []


def test_without_its_runtime_the_job_says_how_to_get_it(job):
    job["spec"]["trainer"]["image"] = "example.com/own:1"
    result = converted(job)
    assert (result.spec["replicas"], result.trainer["image"]) == (4, "example.com/own:1")
    result.warns("kubectl get clustertrainingruntime torch -o yaml")


def test_a_runtime_of_another_namespace_is_not_used(runtime, job):
    runtime |= {"kind": "TrainingRuntime", "metadata": {"name": "torch", "namespace": "theirs"}}
    job["metadata"]["namespace"], job["spec"]["runtimeRef"]["kind"] = "ours", "TrainingRuntime"
    result = converted(runtime, job)
    assert result.documents[0] == runtime
    result.warns("no TrainJob of the input uses it", "which is not in the input", "needs an image")


def test_a_train_job_that_passes_through_keeps_its_runtime(runtime, job):
    job["apiVersion"] = "example.com/v1"
    assert converted(runtime, job).documents == [runtime, job]


@pytest.mark.parametrize(
    "fields",
    [
        {"podSpecOverrides": [{"targetJobs": [{"name": "node"}], **POD_PATCH}]},
        {"podTemplateOverrides": [{"targetJobs": [{"name": "node"}], "spec": POD_PATCH}]},
        {"runtimePatches": [{"manager": "me", "trainingRuntimeSpec": {"template": {"spec": RUNTIME_PATCH}}}]},
    ],
)
def test_each_releases_patches_apply(runtime, job, fields):
    job["spec"] |= fields
    result = converted(runtime, job)
    assert (result.pod["serviceAccountName"], result.env) == ("sa", {"NCCL_DEBUG": "INFO", "HF_HOME": "/hf"})
    result.warns()


def test_a_patch_for_no_job_is_reported(runtime, job):
    job["spec"]["podTemplateOverrides"] = [{"targetJobs": [{"name": "nodes"}], "spec": POD_PATCH}]
    converted(runtime, job).warns("nodes, which is no job of the runtime")


def test_a_patch_must_name_its_containers(runtime, job):
    job["spec"]["podTemplateOverrides"] = [{"spec": {"containers": [{"image": "x"}]}}]
    assert "spec.podTemplateOverrides[0] has a container without a name" in refusal_of(runtime, job)


def test_without_gpus_torch_has_a_rank_for_each_cpu_asked_for(runtime, job):
    job["spec"]["trainer"]["resourcesPerNode"] = {"requests": {"cpu": "2500m"}}
    assert converted(runtime, job).spec["nprocPerNode"] == 3
    job["spec"]["trainer"]["numProcPerNode"] = 5
    assert converted(runtime, job).spec["nprocPerNode"] == 5


def test_a_runtime_without_torch_keeps_torchruns_defaults(runtime, job):
    del runtime["spec"]["mlPolicy"]["torch"]
    result = converted(runtime, job)
    assert result.spec["nprocPerNode"] == 1
    result.warns("torchrun had no --nnodes")


@pytest.mark.parametrize("framework", ["jax", "xgboost", "flux"])
def test_another_frameworks_policy_is_reported(runtime, job, framework):
    runtime["spec"]["mlPolicy"] = {framework: {}}
    job["spec"]["trainer"]["command"] = ["python", "train.py"]
    result = converted(runtime, job)
    assert result.spec["launcher"] == {"kind": "Process"}
    result.warns(f"mlPolicy.{framework} is not carried over")


def test_a_success_policy_is_reported_under_the_launcher_process_too(runtime, job):
    runtime["spec"]["template"]["spec"]["successPolicy"] = {"operator": "Any"}
    job["spec"]["trainer"]["command"] = ["python", "train.py"]
    converted(runtime, job).warns("successPolicy is not carried over")


def test_an_mpi_runtime_has_a_slot_for_each_gpu(runtime, job):
    runtime["spec"]["mlPolicy"] = {"mpi": {"numProcPerNode": 1, "runLauncherAsNode": True}}
    jobs_of(runtime)[:] = [replicated_job("launcher"), replicated_job("node", command=["/usr/sbin/sshd", "-De"])]
    job["spec"]["trainer"]["command"] = ["mpirun", "python", "train.py"]
    result = converted(runtime, job)
    assert [result.spec[key] for key in ("replicas", "nprocPerNode", "launcher")] == [4, 2, {"kind": "MPI"}]
    assert result.trainer["command"] == ["mpirun", "python", "train.py"]
    result.warns()


def test_an_initializer_becomes_a_job(runtime, job):
    fetch = replicated_job("dataset-initializer")
    fetch["template"]["metadata"] = {"labels": {STEP: "dataset-initializer"}}
    jobs_of(runtime)[0]["dependsOn"] = [{"name": "dataset-initializer", "status": "Complete"}]
    jobs_of(runtime).insert(0, fetch)
    job["spec"]["initializer"] = {
        "dataset": {"storageUri": "hf://a/b", "secretRef": {"name": "token"}},
        "model": {"storageUri": "hf://c/d"},
    }
    result = converted(runtime, job)
    container = container_of(result.documents[0]["spec"])
    assert container["env"] == [{"name": "STORAGE_URI", "value": "hf://a/b"}]
    assert container["envFrom"] == [{"secretRef": {"name": "token"}}] and result.spec["suspend"]
    result.warns("becomes the Job finetune-dataset-initializer", "initializer.model is not carried over")


@pytest.mark.parametrize(
    ("policy", "scheduler", "expected"),
    [
        ({"volcano": {}}, "volcano", {}),
        ({"coscheduling": {"scheduleTimeoutSeconds": 90}}, "default-scheduler", {"scheduleTimeoutSeconds": 90}),
    ],
)
def test_pod_groups_are_kept(runtime, job, policy, scheduler, expected):
    runtime["spec"]["podGroupPolicy"] = policy
    result = converted(runtime, job)
    assert (result.pod["schedulerName"], result.spec["runPolicy"]) == (scheduler, {"schedulingPolicy": expected})
    result.warns()


def test_torchtunes_missing_recipe_is_reported(runtime, job):
    job["spec"]["trainer"]["command"] = ["tune", "run"]
    converted(runtime, job).warns("Kubeflow chose torchtune's recipe and config")
