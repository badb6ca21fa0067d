import copy

import pytest

from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job
from rtj.manifests.pod import build_pod
from rtj.manifests.sidecar import SidecarConfig
from rtj.manifests.validation import errors_at_apply, errors_in, warnings_about

SIDECAR = SidecarConfig("rtj:1", "https://rtj", "CA", image_pull_secrets=[{"name": "ours"}])


def spec_of(container=(), metadata=None, path=None, **pod):
    trainer = {"name": "main", "image": "i", "command": ["torchrun"], "args": ["train.py"], **dict(container)}
    template = {"metadata": metadata, "spec": {"containers": [trainer], **pod}}
    return JobSpec.model_validate({"replicas": 2, "template": template, "checkpoint": {"path": path}})


def pod_of(spec, avoided=()):
    return build_pod(Job("ns", "gpt", "uid", spec), SIDECAR, "gpt-1-abcde", 1, 4, avoided)


def test_the_users_own_settings_are_kept_and_the_template_is_not_changed():
    spec = spec_of(
        {"env": [{"name": "NCCL_DEBUG", "value": "INFO"}], "resources": {"limits": {"vpc.amazonaws.com/efa": 4}}},
        metadata={"labels": {"team": "a"}, "annotations": {"k8s.v1.cni.cncf.io/networks": "rdma"}},
        initContainers=[{"name": "fetch"}],
        imagePullSecrets=[{"name": "theirs"}],
        terminationGracePeriodSeconds=0,
    )
    template = copy.deepcopy(spec.template)

    pod = pod_of(spec)

    [trainer] = pod["spec"]["containers"]
    assert (trainer["command"][-1], trainer["args"], trainer["env"][0]["value"]) == ("torchrun", ["train.py"], "INFO")
    assert trainer["resources"] == template["spec"]["containers"][0]["resources"]
    assert (
        pod["metadata"]["labels"].items() >= {"team": "a", "rtj.dev/job-name": "gpt", "rtj.dev/node-rank": "1"}.items()
    )
    assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == "rdma"
    assert [container["name"] for container in pod["spec"]["initContainers"]] == ["fetch", "rtj-sidecar"]
    assert pod["spec"]["imagePullSecrets"] == [{"name": "theirs"}, {"name": "ours"}]
    assert pod["spec"]["terminationGracePeriodSeconds"] == 0
    assert spec.template == template


def test_a_suspect_node_is_only_a_preference_and_a_pod_with_a_node_name_avoids_nothing():
    def affinity(spec):
        pod = build_pod(Job("ns", "gpt", "uid", spec), SIDECAR, "gpt-1", 1, 4, ["dead"], ["suspect"])
        return pod["spec"].get("affinity")

    [preferred] = affinity(spec_of())["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"]

    assert preferred["preference"]["matchFields"] == [
        {"key": "metadata.name", "operator": "NotIn", "values": ["suspect"]}
    ]
    assert affinity(spec_of(nodeName="dead")) is None


def test_only_the_sidecar_gets_the_token():
    pod = pod_of(spec_of(volumes=None))["spec"]

    def mounted(container):
        return {mount["name"] for mount in container["volumeMounts"]}

    assert mounted(pod["containers"][0]) == {"rtj", "rtj-shm", "rtj-snapshots"}
    assert mounted(pod["initContainers"][0]) == {"rtj", "rtj-credentials"}
    assert (pod["restartPolicy"], pod["terminationGracePeriodSeconds"]) == ("Never", 120)


@pytest.mark.parametrize(("pod_user", "sidecar_user"), [(None, 65532), (0, 65532), (12345, None)])
def test_the_sidecar_is_never_root_and_takes_the_pods_user(pod_user, sidecar_user):
    pod = pod_of(spec_of(securityContext={"runAsUser": pod_user}))

    assert pod["spec"]["initContainers"][0]["securityContext"].get("runAsUser") == sidecar_user


def test_an_avoided_node_is_excluded_from_every_term_of_the_users_affinity():
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    terms = [{"matchExpressions": [{"key": "zone", "operator": "In", "values": [zone]}]} for zone in "ab"]

    pod = pod_of(spec_of(affinity={"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}), avoided=["n1"])

    not_n1 = [{"key": "metadata.name", "operator": "NotIn", "values": ["n1"]}]
    assert pod["spec"]["affinity"]["nodeAffinity"][required]["nodeSelectorTerms"] == [
        {**term, "matchFields": not_n1} for term in terms
    ]


def test_a_name_that_rtj_needs_is_an_error():
    [error] = errors_in(Job("ns", "gpt", "uid", spec_of(volumes=[{"name": "data"}, {"name": "rtj"}])))

    assert error.startswith("spec.template.spec.volumes[1].name")


@pytest.mark.parametrize(
    ("path", "problem"),
    [("/data/run", None), ("/data/tmp/run", "emptyDir"), ("/ro/run", "read-only"), ("/database", "no volume")],
)
def test_the_innermost_mount_decides_whether_checkpoints_last(path, problem):
    mounts = [
        {"name": "claim", "mountPath": "/data/"},
        {"name": "implicit", "mountPath": "/data/tmp"},
        {"name": "claim", "mountPath": "/ro", "readOnly": True},
    ]
    volumes = [{"name": "claim", "persistentVolumeClaim": {"claimName": "c"}}, {"name": "implicit"}]

    warnings = warnings_about(spec_of({"volumeMounts": mounts}, path=path, volumes=volumes))

    assert [problem in warning for warning in warnings] == ([True] if problem else [])


def launched(launcher, limits, command=("python", "train.py"), **spec):
    template = spec_of({"resources": {"limits": limits}, "command": list(command)}).template
    return JobSpec.model_validate({"replicas": 2, "template": template, "launcher": launcher, **spec})


@pytest.mark.parametrize(
    ("limits", "device", "processes"),
    [({"google.com/tpu": 4}, "TPU", "1"), ({"aws.amazon.com/neuroncore": 32}, "NEURON", "32"), ({}, None, "1")],
)
def test_xlas_device_and_processes_follow_the_pods_resources(limits, device, processes):
    [trainer] = pod_of(launched({"kind": "XLA"}, limits))["spec"]["containers"]

    env = {each["name"]: each["value"] for each in trainer["env"]}
    assert (env.get("PJRT_DEVICE"), env["RTJ_NPROC_PER_NODE"]) == (device, processes)


def test_what_a_launcher_cannot_do_is_named():
    too_many = launched({"kind": "MPI", "mpi": {"processes": 17}}, {"nvidia.com/gpu": 8})
    spare_tpu = launched({"kind": "XLA"}, {"google.com/tpu": 4}, spares=1)

    assert errors_at_apply(Job("ns", "gpt", "uid", too_many))[0].endswith("2 to 16")
    assert "fixed shape" in errors_in(Job("ns", "gpt", "uid", spare_tpu))[0]
    assert "set spec.launcher.kind: MPI" in warnings_about(launched({}, {}, command=["mpirun"]))[0]
