import pytest

from tests.unit.convert.converting import GPU, container_of, converted, load, refusal_of, replicated_job

RENUMBERED = "JOB_COMPLETION_INDEX was batch.kubernetes.io/job-completion-index, and now counts all pods"


def job_set(*jobs, **fields):
    spec = {"replicatedJobs": list(jobs or [replicated_job("workers", 4)]), **fields}
    return {"apiVersion": "jobset.x-k8s.io/v1alpha2", "kind": "JobSet", "metadata": {"name": "resnet"}, "spec": spec}


def after(name, status="Complete"):
    return [{"name": name, "status": status}]


def test_an_indexed_job_keeps_its_index():
    result = converted(*load("job_set"))
    assert (result.spec["replicas"], result.spec["runPolicy"]) == (4, {"backoffLimit": 4})
    assert result.env == {"JOB_COMPLETION_INDEX": "$(PET_NODE_RANK)"}
    assert "restartPolicy" not in result.pod
    result.warns()


def test_jobs_of_one_pod_each_keep_their_index_of_zero():
    result = converted(job_set(replicated_job("workers", 1, replicas=3)))
    assert (result.spec["replicas"], result.env) == (3, {"JOB_COMPLETION_INDEX": "0"})
    result.warns()


def test_several_jobs_of_several_pods_get_one_running_index():
    result = converted(job_set(replicated_job("slice", 4, replicas=2)))
    assert result.spec["replicas"] == 8
    result.warns(RENUMBERED)


def test_a_leader_of_the_same_image_trains_too_and_another_image_is_left_out():
    leader, redis = replicated_job("leader", command=["sh", "lead.sh"]), replicated_job("store", image="redis")
    result = converted(job_set(leader, replicated_job("workers", 3), redis))
    assert (result.spec["replicas"], result.trainer["command"]) == (4, ["sh", "run.sh"])
    result.warns("the templates of leader and workers differ", "(store) is left out", RENUMBERED)


def test_what_must_complete_first_becomes_a_job_and_the_training_waits():
    jobs = replicated_job("fetch"), replicated_job("workers", 4, dependsOn=after("fetch"))
    result = converted(job_set(*jobs, replicated_job("upload", dependsOn=after("workers"))))
    fetch = result.documents[0]
    assert (fetch["kind"], fetch["metadata"]["name"]) == ("Job", "resnet-fetch")
    assert fetch["spec"]["template"]["spec"]["restartPolicy"] == "OnFailure"
    assert (result.spec["replicas"], result.spec["suspend"]) == (4, True)
    result.warns("kubectl wait --for=condition=Complete job/resnet-fetch", "(upload) is left out")


def test_a_job_that_completes_before_the_leader_is_ready_does_not_train():
    leader = replicated_job("leader", dependsOn=after("fetch"))
    workers = replicated_job("workers", 3, dependsOn=after("leader", "Ready"))
    result = converted(job_set(replicated_job("fetch"), leader, workers))
    assert result.spec["replicas"] == 4
    result.warns("becomes the Job resnet-fetch", "[2].dependsOn is not carried over", RENUMBERED)


def test_an_order_of_starting_is_reported():
    jobs = replicated_job("leader"), replicated_job("workers", 3)
    result = converted(job_set(*jobs, startupPolicy={"startupPolicyOrder": "InOrder"}))
    result.warns("startupPolicy is not carried over", RENUMBERED)


def test_a_launcher_with_mpirun_makes_an_mpi_job():
    jobs = replicated_job("launcher", command=["mpirun", "./a"]), replicated_job("node", 2, command=["/usr/sbin/sshd"])
    result = converted(job_set(*jobs, successPolicy={"operator": "All", "targetReplicatedJobs": ["launcher"]}))
    assert (result.spec["replicas"], result.spec["launcher"]) == (2, {"kind": "MPI"})
    assert result.trainer["command"] == ["mpirun", "./a"]
    result.warns("the slots of each pod, is taken to be 1")


def test_torchrun_keeps_its_own_default_of_one_rank():
    workers = replicated_job("workers", 2, command=["torchrun", "a.py"])
    container_of(workers["template"]["spec"])["resources"] = {"limits": {GPU: 8}}
    result = converted(job_set(workers))
    assert result.spec["nprocPerNode"] == 1
    result.warns("torchrun had no --nnodes, and now all 2 pods train together")


def test_a_claim_template_becomes_a_claim():
    workers, claim = replicated_job("workers"), {"accessModes": ["ReadWriteMany"]}
    container_of(workers["template"]["spec"])["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
    policies = [{"templates": [{"metadata": {"name": "data"}, "spec": claim}]}]
    result = converted(job_set(workers, volumeClaimPolicies=policies))
    assert (result.documents[0]["metadata"], result.documents[0]["spec"]) == ({"name": "data-resnet"}, claim)
    assert result.pod["volumes"] == [{"name": "data", "persistentVolumeClaim": {"claimName": "data-resnet"}}]
    result.warns("which outlives the job")


@pytest.mark.parametrize(
    ("policy", "retries", "limit"),
    [
        ({"maxRestarts": 2}, 1, 5),
        ({}, 4, 4),
        ({"maxRestarts": 2, "rules": [{"action": "FailJobSet"}]}, 0, 0),
        ({"maxRestarts": 2, "rules": [{"action": "RestartJobSetAndIgnoreMaxRestarts"}]}, 0, 1_000_000),
    ],
)
def test_the_restarts_of_the_set_and_of_its_jobs_make_one_limit(policy, retries, limit):
    workers = replicated_job("workers", 4)
    workers["template"]["spec"]["backoffLimit"] = retries
    result = converted(job_set(workers, failurePolicy=policy))
    assert result.spec["runPolicy"] == {"backoffLimit": limit}
    result.warns()


def test_rules_by_exit_code_are_kept():
    workers = replicated_job("workers", 4)
    workers["template"]["spec"]["podFailurePolicy"] = {
        "rules": [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]},
            {"action": "Ignore", "onExitCodes": {"operator": "In", "values": [143]}},
            {"action": "FailJob", "onExitCodes": {"operator": "NotIn", "values": list(range(3, 256))}},
            {"action": "FailIndex", "onExitCodes": {"operator": "In", "values": [9]}},
        ]
    }
    result = converted(job_set(workers))
    rules = [{"action": "RestartFree", "exitCodes": [143]}, {"action": "Fail", "exitCodes": [1, 2]}]
    assert result.spec["runPolicy"] == {"rules": rules}
    result.warns("podFailurePolicy.rules[3] is not carried over")


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"successPolicy": {"operator": "Any"}}, "successPolicy is not carried over"),
        ({"network": {"subdomain": "net"}}, "subdomain is not carried over"),
        ({"coordinator": {"replicatedJob": "workers"}}, "coordinator is not carried over"),
        ({"failurePolicy": {"restartStrategy": "InPlaceRestart"}}, "take JobSet's restart agent out"),
        ({"failurePolicy": {"rules": [{"action": "FailJobSet", "targetReplicatedJobs": ["x"]}]}}, "rules[0] is not"),
    ],
)
def test_a_field_with_no_counterpart_is_reported(fields, warning):
    converted(job_set(**fields)).warns(warning)


def test_a_pods_host_name_is_reported():
    workers = replicated_job("workers", 4, command=["ping", "resnet-workers-0-0.resnet"])
    converted(job_set(workers)).warns("resnet-workers-0-0 won't resolve")


def test_a_set_needs_pods():
    assert "needs a job with at least one pod" in refusal_of(job_set(replicated_job("workers", 0)))
