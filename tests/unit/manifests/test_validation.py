import pytest

from rtj.api.spec import JobSpec
from rtj.manifests.validation import errors_in_profiling, warnings_about_profiling

ASKED = {"workers": ["rank-0", "rank-1*"], "steps": {"start": 10, "stop": 15}}


def spec_of(profiling, checkpoints="/shared/job"):
    trainer = {"name": "trainer", "command": ["x"], "volumeMounts": [{"name": "data", "mountPath": "/shared"}]}
    pod = {"containers": [trainer], "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}
    fields = {"replicas": 2, "template": {"spec": pod}, "checkpoint": {"path": checkpoints}, "profiling": profiling}
    return JobSpec.model_validate(fields)


@pytest.mark.parametrize("profiling", [ASKED, {}, {"path": "/tmp"}, {"options": {"-t": "cuda", "sample": ""}}])
def test_a_complete_profiling_request_or_none_is_accepted_without_a_warning(profiling):
    assert errors_in_profiling(spec_of(profiling)) + warnings_about_profiling(spec_of(profiling)) == []


@pytest.mark.parametrize(
    ("profiling", "words"),
    [
        ({"workers": ["*"]}, "set together"),
        ({"steps": ASKED["steps"]}, "set together"),
        ({**ASKED, "steps": {"start": 5, "stop": 5}}, "greater than start"),
        ({"options": {"trace=cuda": ""}}, "no flag of nsys"),
        ({"options": {"-d": "60"}}, "would end the rank"),
        ({"options": {"capture-range-end": "stop-shutdown"}}, "would end the rank"),
    ],
)
def test_invalid_profiling_is_refused(profiling, words):
    [error] = errors_in_profiling(spec_of(profiling))
    assert words in error


def test_traces_that_would_be_lost_and_patterns_that_match_nobody_get_a_warning():
    assert warnings_about_profiling(spec_of({**ASKED, "workers": ["rank-1", "rank-2"]}, checkpoints=None)) == [
        "spec.profiling.workers: rank-2 matches none of rank-0 to rank-1",
        "the folder for traces, /rtj/profiles, is on no volume, so traces are lost with the pod; "
        "set spec.profiling.path to one on a volume",
    ]
