import copy

import pytest

from rtj.manifests.injection import inject
from rtj.manifests.sidecar import SidecarConfig

SIDECAR = SidecarConfig("rtj:1", "https://rtj", "CA", resources={"requests": {"cpu": "50m"}})


def pod_of(*containers, annotations=None, **spec):
    return {"metadata": {"annotations": annotations}, "spec": {"containers": list(containers), **spec}}


def container(name="main", command=("python", "train.py"), **fields):
    return {"name": name, **({"command": list(command)} if command else {}), **fields}


def test_it_is_idempotent_changes_no_input_and_keeps_what_the_pod_had():
    pod = pod_of(container(args=["--x"]), initContainers=[{"name": "fetch"}], restartPolicy="OnFailure")
    before = copy.deepcopy(pod)

    injected, warnings = inject(pod, SIDECAR)

    [trainer] = injected["spec"]["containers"]
    assert (trainer["command"][-2:], trainer["args"], warnings) == (["python", "train.py"], ["--x"], [])
    sidecars = [(each["name"], each.get("restartPolicy")) for each in injected["spec"]["initContainers"]]
    assert sidecars == [("fetch", None), ("rtj-sidecar", "Always")]
    assert (injected["spec"]["restartPolicy"], pod) == ("OnFailure", before)
    assert inject(injected, SIDECAR) == (None, [])


@pytest.mark.parametrize(
    ("containers", "annotations", "trainer"),
    [
        ([container("proxy"), container("pytorch")], None, "pytorch"),
        ([container("proxy"), container("b", resources={"limits": {"nvidia.com/gpu": 1}})], None, "b"),
        ([container("a"), container("b")], None, "a"),
        ([container("trainer"), container("b")], {"rtj.dev/trainer": "b"}, "b"),
    ],
)
def test_only_the_trainer_is_changed(containers, annotations, trainer):
    injected, _ = inject(pod_of(*containers, annotations=annotations), SIDECAR)

    assert [each["name"] for each in injected["spec"]["containers"] if each not in containers] == [trainer]


@pytest.mark.parametrize(
    ("fields", "why"),
    [({"command": None}, "names no command"), ({"command": ["/train"]}, "may have no shell"), ({"tty": True}, "tty")],
)
def test_a_command_that_may_not_be_safe_to_wrap_runs_unchanged_with_a_warning(fields, why):
    own = container(**fields)

    injected, [warning] = inject(pod_of(own), SIDECAR)

    assert injected["spec"]["containers"] == [own | {"volumeMounts": [{"name": "rtj", "mountPath": "/rtj"}]}]
    assert why in warning
    assert injected["metadata"]["annotations"]["rtj.dev/not-watched"] == warning


def test_without_a_command_only_a_pythonpath_that_the_pod_sets_is_extended():
    injected, _ = inject(pod_of(container(command=None, env=[{"name": "PYTHONPATH", "value": "/app"}])), SIDECAR)

    assert injected["spec"]["containers"][0]["env"][0]["value"].startswith("/app:/rtj/")


@pytest.mark.parametrize(
    ("pod", "why"),
    [
        (pod_of(container(), volumes=[{"name": "rtj"}]), "the name rtj"),
        (pod_of(container(volumeMounts=[{"name": "a", "mountPath": "/rtj/a"}])), "mounts a volume at /rtj"),
        (pod_of(container(), os={"name": "windows"}), "Windows"),
        (pod_of(container(), annotations={"rtj.dev/trainer": "typo"}), "names none of its containers"),
    ],
)
def test_a_pod_that_the_sidecar_would_break_is_left_alone(pod, why):
    injected, [warning] = inject(pod, SIDECAR)

    assert injected is None
    assert why in warning


def test_a_bad_annotation_is_a_warning_and_a_pods_own_resources_are_not_exceeded():
    pod = pod_of(container(), annotations={"rtj.dev/hang-timeout": "soon"}, resources={"requests": {"cpu": 1}})

    injected, [warning] = inject(pod, SIDECAR, suspect_nodes=["slow"])

    assert "rtj.dev/hang-timeout is ignored: it must be auto or never or a time" in warning
    assert injected["spec"]["initContainers"][0]["resources"] == {}
    assert list(injected["spec"]["affinity"]["nodeAffinity"]) == ["preferredDuringSchedulingIgnoredDuringExecution"]
