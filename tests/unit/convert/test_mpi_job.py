import pytest

from tests.unit.convert.converting import GPU, container_of, converted, load, pod_of, refusal_of, roles_of


@pytest.fixture
def job():
    return load("mpi_job")[0]


def test_the_workers_get_the_launchers_command_and_lose_their_sshd(job):
    result = converted(job)
    trainer = {
        "name": "worker",
        "image": "example.com/horovod:2",
        "command": ["mpirun", "-np", "8", "python", "train.py"],
        "env": [{"name": "NCCL_DEBUG", "value": "INFO"}],
        "resources": {"limits": {GPU: 4}},
    }
    assert result.spec == {
        "replicas": 2,
        "nprocPerNode": 4,
        "launcher": {"kind": "MPI"},
        "runPolicy": {"ttlSecondsAfterFinished": 600},
        "template": {"spec": {"containers": [trainer]}},
    }
    result.warns()


def test_a_launcher_that_trains_counts_as_a_pod(job):
    job["spec"]["runLauncherAsWorker"] = True
    assert converted(job).spec["replicas"] == 3
    del roles_of(job)["Worker"]
    assert converted(job).spec["replicas"] == 1


def test_the_gang_no_longer_counts_the_launcher(job):
    job["spec"]["runPolicy"] = {"schedulingPolicy": {"minAvailable": 3, "queue": "hpc"}}
    assert converted(job).spec["runPolicy"]["schedulingPolicy"] == {"minAvailable": 2, "queue": "hpc"}


def test_the_launchers_volumes_are_kept_and_the_rest_is_reported(job):
    launcher, mounts, volumes = roles_of(job)["Launcher"], [{"name": "code", "mountPath": "/code"}], [{"name": "code"}]
    container_of(launcher)["volumeMounts"] = mounts
    pod_of(launcher).update(volumes=volumes, serviceAccountName="uploader")
    result = converted(job)
    assert (result.trainer["volumeMounts"], result.pod["volumes"]) == (mounts, volumes)
    result.warns("only Launcher has spec.serviceAccountName")


def test_kubeflows_hostfile_becomes_rtjs(job):
    container_of(roles_of(job)["Launcher"])["command"] = ["mpirun", "--hostfile", "/etc/mpi/hostfile", "./a"]
    result = converted(job)
    assert result.trainer["command"] == ["mpirun", "--hostfile", "$(RTJ_HOSTFILE)", "./a"]
    result.warns()


@pytest.mark.parametrize(
    ("role", "command", "warnings"),
    [
        ("Launcher", "mpirun -H allreduce-worker-0 ./a", ["-H won't work", "allreduce-worker-0 won't resolve"]),
        ("Launcher", "mpirun -mca plm_rsh_agent /bin/kubexec ./a", ["plm_rsh_agent won't work"]),
        ("Launcher", "horovodrun -np 8 python a.py", ["horovodrun can't start ranks"]),
        ("Launcher", "./launch", ["doesn't show a call of mpirun"]),
        ("Worker", "sh setup.sh", ['Worker\'s command "sh setup.sh" is not carried over']),
        ("Worker", "sleep infinity", []),
    ],
)
def test_commands_that_need_a_change(job, role, command, warnings):
    container_of(roles_of(job)[role])["command"] = command.split()
    converted(job).warns(*warnings)


def test_only_open_mpi_carries_over(job):
    job["spec"]["mpiImplementation"] = "OpenMPI"
    converted(job).warns()
    job["spec"]["mpiImplementation"] = "Intel"
    converted(job).warns("rtj works with Open MPI only")


@pytest.mark.parametrize(("version", "limit"), [("v1", 0), ("v2beta1", None)])
def test_restart_policy_never_sets_a_limit_of_zero_only_in_v1(job, version, limit):
    job["apiVersion"] = f"kubeflow.org/{version}"
    roles_of(job)["Launcher"]["restartPolicy"] = "Never"
    assert converted(job).spec["runPolicy"].get("backoffLimit") == limit


def test_a_job_needs_a_launcher(job):
    del roles_of(job)["Launcher"]
    assert "spec.mpiReplicaSpecs needs a Launcher" in refusal_of(job)
