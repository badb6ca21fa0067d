import copy

import pytest
from pydantic import ValidationError

from rtj.api.defaults import problems_in, with_defaults
from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job

GPU = {"key": "nvidia.com/gpu", "operator": "Exists"}


def template(name="trainer", pod=(), **container):
    return {"template": {"spec": {"containers": [{"name": name, **container}], **dict(pod)}}}


def variables(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_the_job_wins_at_every_depth_and_neither_input_changes():
    defaults = {
        "runPolicy": {"backoffLimit": 10, "cleanPodPolicy": "All"},
        "profiling": {"options": {"trace": "cuda", "sample": "cpu"}},
        **template(env=variables(NCCL_DEBUG="WARN", NCCL_PROTO="simple"), args=["theirs"], pod={"tolerations": [GPU]}),
    }
    spec = {
        "runPolicy": {"backoffLimit": 0},
        "profiling": {"options": {"trace": "nvtx"}},
        **template(env=variables(NCCL_DEBUG="INFO", OWN="1"), args=["own"], pod={"tolerations": [{"key": "spot"}]}),
    }
    before = copy.deepcopy((spec, defaults))

    merged = with_defaults(spec, defaults)

    assert merged == {
        "runPolicy": {"backoffLimit": 0, "cleanPodPolicy": "All"},
        "profiling": {"options": {"trace": "nvtx", "sample": "cpu"}},
        **template(
            env=variables(NCCL_PROTO="simple", NCCL_DEBUG="INFO", OWN="1"),
            args=["own"],
            pod={"tolerations": [GPU, {"key": "spot"}]},
        ),
    }
    for item in merged["template"]["spec"]["tolerations"] + merged["template"]["spec"]["containers"][0]["env"]:
        item.clear()
    assert (spec, defaults) == before


@pytest.mark.parametrize(
    ("default", "own", "merged"),
    [
        ({"env": variables(A="1")}, {"env": [{"name": "A", "valueFrom": {}}]}, None),
        ({"env": variables(A="1")}, {"env": []}, None),
        ({"env": variables(A="1")}, {"env": None}, {"env": variables(A="1")}),
        (
            {"volumeMounts": [{"name": "a", "mountPath": "/d"}]},
            {"volumeMounts": [{"name": "b", "mountPath": "/d"}]},
            None,
        ),
        ({"stdin": True}, {"stdin": False}, None),
    ],
    ids=["another source", "opting out", "null", "same folder", "false"],
)
def test_two_items_are_never_mixed_into_an_invalid_one(default, own, merged):
    assert with_defaults(template(**own), template(**default)) == template(**merged or own)


def test_the_default_trainer_is_a_jobs_only_container_by_any_name():
    merged = with_defaults(template("main", image="i"), template(workingDir="/w"))

    assert merged == template("main", image="i", workingDir="/w")


def test_a_job_has_the_defaults_in_its_status_and_one_from_before_defaults_keeps_its_pods():
    body = {"metadata": {"name": "j", "namespace": "n"}, "spec": {"replicas": 1, **template(command=["x"])}}
    plain = Job.from_json(body | {"status": {"phase": "Running"}})
    laid = Job.from_json(body | {"status": {"phase": "Running", "defaults": {"runPolicy": {"backoffLimit": 9}}}})

    assert (plain.spec.run_policy.backoff_limit, laid.spec.run_policy.backoff_limit) == (3, 9)
    assert plain.spec.template_hash == laid.spec.template_hash
    assert (Job.from_json(body).is_before_start, plain.is_before_start) == (True, False)


@pytest.mark.parametrize(
    ("defaults", "problem"),
    [
        ({"runPolicy": {"backofLimit": 1}}, "runPolicy.backofLimit is not a field"),
        ({"runPolicy": {"backoffLimit": "many"}}, "runPolicy.backoffLimit: "),
        ({"checkpoint": {"path": "/shared"}}, "checkpoint.path can't have a default"),
        ({"template": {"spec": {"containers": ["trainer"]}}}, "not a pod template"),
        ({"hangs": {"timeout": "soon"}}, "hangs.timeout must be auto, or never, or a duration"),
    ],
)
def test_bad_defaults_are_named(defaults, problem):
    [found] = problems_in(defaults)

    assert problem in found


def test_an_unknown_launcher_is_refused_with_the_valid_ones():
    with pytest.raises(ValidationError, match="'Auto', 'Torch', 'Process', 'MPI' or 'XLA'"):
        JobSpec.model_validate({"replicas": 1, "launcher": {"kind": "Ray"}, **template(command=["x"])})


def test_defaults_that_a_release_ran_with_are_still_taken():
    assert problems_in({"runPolicy": {"rules": [{"action": "Fail"}], "backoffResetAfter": "0s"}}) == []
