"""Jobs, histories and pods, with any values that an API server would let through."""

import copy

from hypothesis import example, given
from hypothesis import strategies as st

from rtj.api import names
from rtj.api.defaults import problems_in, with_defaults
from rtj.api.history import History
from rtj.api.status import JobStatus
from rtj.cli import jobs
from rtj.cluster.injected import InjectedPod
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.report import status_text
from rtj.report.html.page import render
from rtj.report.job_view import JobView
from tests.fuzzing import ODD_TEXTS, mutated, seeded
from tests.unit.api import schemas
from tests.unit.policy.simulation import TEMPLATE, Simulation
from tests.unit.stored.record import SPEC
from tests.unit.stored.releases import admitted, load
from trainer_sidecar.protocol.pod import DesiredPodState
from trainer_sidecar.protocol.wire import decode, encode

STORED, HISTORY = load("with_histories", "running"), load("with_histories", "history")["history"]
JOB, POD = STORED["job"], STORED["pods"][0]
LONGEST = "9" * 31 + "h"
DURATIONS = st.sampled_from(["0.001ms", "90s", LONGEST])


def valid(schema):
    """Values that the schema takes, with times of the years 1971 to 2099, and counts that a pod could report."""
    if "enum" in schema:
        return st.sampled_from(schema["enum"])
    if "properties" in schema:
        return st.fixed_dictionaries({name: valid(child) for name, child in schema["properties"].items()})
    if "items" in schema:
        return st.lists(valid(schema["items"]), max_size=2)
    if "format" in schema:
        return st.sampled_from(["1971-01-01T00:00:00.000Z", "2026-12-29T10:20:30.456Z", "2099-12-31T23:59:59.999Z"])
    numbers = [each for each in (0, 1, 7, 2**53 - 1) if schema.get("minimum", 0) <= each]
    choices = {"string": ODD_TEXTS, "boolean": [False, True], "integer": numbers, "number": [0, 0.5, 1e9]}
    return st.sampled_from({**choices, "object": [{}]}[schema["type"]])


def assert_runs(spec):
    sim = Simulation.training(**spec)
    sim.spec["suspend"] = True
    sim.reconcile()
    assert sim.desired and all(decode(encode(each), DesiredPodState) == each for each in sim.desired.values())


@seeded(10)
@given(status=valid(schemas.JOB["properties"]["status"]), history=valid(schemas.HISTORY["properties"]["history"]))
def test_a_status_and_a_history_come_back(status, history):
    assert (JobStatus.model_validate(status).to_json(), History.model_validate(history).to_json()) == (status, history)


@seeded(30)
@given(status=mutated(JOB["status"]))
def test_any_status_is_shown_or_its_bad_field_is_named(status):
    try:
        job = jobs.parse(JOB | {"status": status})
    except RtjError as error:
        assert "can't read" in str(error)
    else:
        case = JobView(job, STORED["time"] - 3600, STORED["time"])
        assert status_text.job_lines(case, full=True) and status_text.explanation_json(case) and render(case)


@seeded(30)
@given(history=mutated(HISTORY))
def test_any_history_is_drawn_or_refused(history):
    try:
        whole = History.model_validate(history)
    except ValueError:
        return  # which the operator and the commands take for no history
    assert render(JobView(Job.from_json(JOB), STORED["time"] - 3600, STORED["time"], whole))


@seeded(10)
@given(times=st.lists(DURATIONS, min_size=6, max_size=6), grace=st.sampled_from([-(2**63), 0, 30, 2**63 - 1]))
@example(times=[LONGEST] * 6, grace=2**63 - 1)
def test_any_durations_fit_the_status_and_the_desired_state(times, grace):
    assert_runs(
        {
            "checkpoint": {"interval": times[0]},
            "hangs": {"timeout": times[1]},
            "preflight": {"timeout": times[2]},
            "stragglers": {"reportInterval": times[3]},
            "runPolicy": {"backoffResetAfter": times[4], "placementTimeout": times[5]},
            "template": {"spec": {**TEMPLATE["spec"], "terminationGracePeriodSeconds": grace}},
        }
    )


@seeded(60)
@given(template=mutated(SPEC["template"]))
def test_any_template_gets_an_answer_from_the_webhook(template):
    body = JOB | {"spec": SPEC | {"template": template}}
    if not any(schemas.violations(body, schemas.JOB)):
        assert admitted(body, old=JOB)["allowed"] in (True, False)


_OWN = ("replicas", "elasticPolicy", "template")
SHARED = {key: value for key, value in SPEC.items() if key not in _OWN} | {"checkpoint": {"interval": "10m"}}


@seeded(40)
@given(defaults=mutated(SHARED | {"template": SPEC["template"]}))
@example(defaults={"hangs": {"timeout": "soon"}})
@example(defaults={"preflight": {"timeout": "never"}})
def test_any_defaults_are_named_as_wrong_or_can_be_used(defaults):
    if not problems_in(defaults):
        spec = Job.from_json(
            {**JOB, "spec": {"replicas": 1, "template": TEMPLATE}, "status": {"defaults": defaults}}
        ).spec
        assert spec.template_hash and spec.ranks_per_pod > 0 and spec.preflight.timeout_seconds >= 0
        times = spec.hangs.timeout_seconds, spec.checkpoint.interval_seconds, spec.stragglers.report_seconds
        assert all(each is None or each >= 0 for each in times)
        assert with_defaults(SPEC, defaults)["replicas"] == SPEC["replicas"]


_KEYS = [value for name, value in vars(names).items() if name.endswith(("_LABEL", "_ANNOTATION"))]


@seeded(30)
@given(marks=st.dictionaries(st.sampled_from(_KEYS), st.sampled_from(ODD_TEXTS), min_size=1))
def test_any_labels_and_annotations_leave_a_pod_and_a_job_readable(marks):
    for body, readers in ((POD, (Pod, InjectedPod)), (JOB, (Job,))):
        body = copy.deepcopy(body)
        body["metadata"].setdefault("annotations", {}).update(marks)
        body["metadata"].setdefault("labels", {}).update({key: text[:63] for key, text in marks.items()})
        for reader in readers:
            reader.from_json(body)
