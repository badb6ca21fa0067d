import pytest

from tests.unit.convert.converting import GPU, container_of, converted, load, pytorch_job, refusal_of, roles_of


def with_spec(**fields):
    job = pytorch_job()
    job["spec"] |= fields
    return job


def test_a_master_and_its_workers_become_one_set_of_pods():
    source = load("pytorch_job")[1]
    result = converted(source)
    assert result.job == {
        "apiVersion": "rtj.dev/v1alpha1",
        "kind": "ResilientTrainingJob",
        "metadata": source["metadata"],
        "spec": {
            "replicas": 4,
            "nprocPerNode": 8,
            "suspend": True,
            "runPolicy": {"backoffLimit": 5, "cleanPodPolicy": "None", "activeDeadlineSeconds": 86400},
            "template": roles_of(source)["Worker"]["template"],
        },
    }
    result.warns()


def test_differing_templates_are_named_field_by_field():
    job = pytorch_job()
    container_of(roles_of(job)["Master"]).update(image="example.com/gpt:2", env=[{"name": "LOG", "value": "1"}])
    result = converted(job)
    assert result.trainer == container_of(roles_of(job)["Worker"])
    result.warns(
        "the templates of Master and Worker differ, and all pods get that of Worker",
        'image is "example.com/gpt:2" in Master and "example.com/gpt:1" in Worker',
        "only Master has spec.containers[trainer].env[LOG]",
    )


def test_long_commands_are_shown_from_where_they_differ():
    job = pytorch_job(command=["sh", "-c", f"{'true; ' * 40}torchrun train.py"])
    container_of(roles_of(job)["Master"])["command"][2] += " --log"
    converted(job).warns('torchrun train.py --log" in Master')


def test_templates_that_differ_only_in_rendezvous_options_get_no_warning():
    job = pytorch_job(command=["torchrun", "--node_rank=1", "train.py"], resources={"limits": {GPU: 1, "cpu": 2}})
    master = container_of(roles_of(job)["Master"])
    master["command"][1], master["resources"]["limits"]["cpu"] = "--node_rank=0", "2000m"
    converted(job).warns()


def test_roles_may_be_in_any_case_and_an_unknown_one_is_reported():
    job = pytorch_job()
    roles = roles_of(job)
    job["spec"]["pytorchReplicaSpecs"] = {"worker": roles["Worker"], "Evaluator": roles["Master"]}
    result = converted(job)
    assert result.spec["replicas"] == 3
    result.warns("spec.pytorchReplicaSpecs.Evaluator is not carried over")


@pytest.mark.parametrize(
    ("policy", "run_policy", "warnings"),
    [
        ("OnFailure", None, []),
        ("Never", {"backoffLimit": 0}, []),
        ("ExitCode", {"rules": [{"action": "Fail", "exitCodes": list(range(1, 128))}]}, []),
        ("Always", None, ["restartPolicy is not carried over"]),
    ],
)
def test_restart_policies(policy, run_policy, warnings):
    job = pytorch_job()
    for role in roles_of(job).values():
        role["restartPolicy"] = policy
    result = converted(job)
    assert result.spec.get("runPolicy") == run_policy
    result.warns(*warnings)


def test_differing_restart_policies_are_reported():
    job = pytorch_job()
    roles_of(job)["Master"]["restartPolicy"] = "Never"
    converted(job).warns("Master.restartPolicy is not Worker's OnFailure")


def test_an_elastic_job_keeps_its_size_and_may_shrink():
    policy = {"minReplicas": 2, "maxReplicas": 6, "maxRestarts": 9, "rdzvBackend": "c10d", "metrics": [{"type": "x"}]}
    result = converted(with_spec(elasticPolicy=policy))
    assert (result.spec["replicas"], result.spec["elasticPolicy"]) == (4, {"minReplicas": 2})
    assert result.spec["runPolicy"] == {"backoffLimit": 9}
    result.warns("the job grows only to replicas, 4; raise that to 6", "metrics is not carried over")


def test_a_size_outside_the_elastic_range_is_brought_into_it():
    result = converted(with_spec(elasticPolicy={"minReplicas": 1, "maxReplicas": 2}))
    assert result.spec["replicas"] == 2
    result.warns("doesn't allow the job's 4 pods, so replicas is 2")


def test_of_two_restart_limits_the_greater_counts():
    result = converted(with_spec(elasticPolicy={"maxRestarts": 9}, runPolicy={"backoffLimit": 2}))
    assert result.spec["runPolicy"] == {"backoffLimit": 9}
    result.warns("rtj has one limit")


def test_a_queued_job_is_neither_elastic_nor_suspended():
    job = with_spec(elasticPolicy={"minReplicas": 2, "maxReplicas": 4}, runPolicy={"suspend": True})
    job["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "team"}
    result = converted(job)
    assert result.spec.keys() == {"replicas", "template"}
    assert result.job["metadata"] == job["metadata"]
    result.warns("elasticPolicy is left out", "suspend is left out")


def test_the_gang_is_kept():
    policy = {"minAvailable": 4, "queue": "research", "priorityClass": "high", "minResources": {GPU: 4}}
    result = converted(with_spec(runPolicy={"schedulingPolicy": policy}))
    assert result.spec["runPolicy"] == {"schedulingPolicy": policy}
    result.warns()


def test_a_gang_that_could_not_train_is_reported():
    result = converted(with_spec(runPolicy={"schedulingPolicy": {"minAvailable": 2, "queue": "research"}}))
    assert result.spec["runPolicy"] == {"schedulingPolicy": {"queue": "research"}}
    result.warns("minAvailable is not carried over")


def test_a_gang_scheduler_alone_makes_a_group():
    assert converted(pytorch_job({"schedulerName": "volcano"})).spec["runPolicy"] == {"schedulingPolicy": {}}


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"runPolicy": {"managedBy": "kueue.x-k8s.io/multikueue"}}, "managedBy is not carried over"),
        ({"runPolicy": {"backofLimit": 1}}, "if you meant backoffLimit, correct it"),
        ({"colour": "blue"}, "spec.colour is not carried over, since rtj has nothing like it"),
        ({"nprocPerNode": "cpu"}, "rtj doesn't count a node's CPUs"),
        ({"elasticPolicy": {"standalone": True, "rdzvHost": "etcd"}}, "is not carried over"),
    ],
)
def test_a_field_with_no_counterpart_is_reported(fields, warning):
    converted(with_spec(**fields)).warns(warning)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"pytorchReplicaSpecs": {}}, "spec.pytorchReplicaSpecs needs a Master or a Worker"),
        ({"pytorchReplicaSpecs": ["Master"]}, 'spec.pytorchReplicaSpecs must be a mapping, not ["Master"]'),
        ({"pytorchReplicaSpecs": {"Worker": {"replicas": 2}}}, "Worker.template needs spec.containers"),
        ({"nprocPerNode": 0}, "spec.nprocPerNode must be a whole number from 1 up, not 0"),
        ({"nprocPerNode": "${GPUS}"}, "fill in the file's variables first"),
        ({"runPolicy": {"suspend": "maybe"}}, "spec.runPolicy.suspend must be true or false"),
    ],
)
def test_an_invalid_job_is_refused(fields, problem):
    assert problem in refusal_of(with_spec(**fields))
