"""An upgrade finds the jobs of every earlier release in the cluster. If one of these fails, change the code."""

import json

import pytest

from rtj.api.history import History
from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.policy.decide import decide
from rtj.policy.observed_state import ClusterState, ObservedState, PodLink
from rtj.report import status_text
from rtj.report.html.page import render
from rtj.report.job_view import JobView
from tests.unit.api import schemas
from tests.unit.stored.releases import RELEASES, WITH_HISTORY, admitted, load
from trainer_sidecar.protocol.pod import PodReport
from trainer_sidecar.protocol.wire import decode

each_release = pytest.mark.parametrize("release", RELEASES)
each_state = pytest.mark.parametrize("state", ["running", "finished"])


def as_given(model):
    """Without the defaults of fields that came later."""
    return model.model_dump(mode="json", by_alias=True, exclude_unset=True)


def test_no_release_has_been_removed():
    assert {"before_histories", "with_histories"} <= set(RELEASES) and "with_histories" in WITH_HISTORY


@each_release
@each_state
def test_a_job_opens_whole_and_can_be_written_again(release, state):
    body = load(release, state)["job"]
    job = Job.from_json(body)

    assert as_given(JobSpec.model_validate(body["spec"])) == body["spec"]
    assert as_given(job.status) == body["status"]
    assert list(schemas.objections(body, schemas.JOB)) == []
    assert list(schemas.objections(body | {"status": job.status.to_json()}, schemas.JOB)) == []
    for change in ({"suspend": True}, {"spares": 2}):
        assert admitted(body | {"spec": body["spec"] | change}, old=body) == {"allowed": True, "warnings": []}


@pytest.mark.parametrize("release", WITH_HISTORY)
def test_a_history_opens_whole(release):
    body = load(release, "history")

    assert as_given(History.model_validate(body["history"])) == body["history"]
    assert list(schemas.objections(body, schemas.HISTORY)) == []


@each_release
@each_state
@pytest.mark.parametrize("have_dialled", [False, True])
def test_a_new_operator_restarts_nothing(release, state, have_dialled):
    stored = load(release, state)
    job, pods, now = Job.from_json(stored["job"]), [Pod.from_json(each) for each in stored["pods"]], stored["time"] + 1
    links = {
        uid: PodLink(decode(json.dumps(each), PodReport)) for uid, each in stored["reports"].items() if have_dialled
    }

    decision = decide(ObservedState(job, pods, now, links, ClusterState(node_count=8, listening_since=now)))

    assert {pod.template_hash for pod in pods} == {job.spec.template_hash}
    assert (decision.delete, decision.create, decision.relabel) == ([], [], [])
    for field in ("phase", "attempt", "current", "incidents", "restarts_counted", "strikes"):
        assert getattr(decision.status, field) == getattr(job.status, field)
    attempts = [(each.attempt.number, each.attempt.stop) for each in decision.desired_states.values() if each.attempt]
    assert attempts == [(job.status.attempt, False)] * (3 if state == "running" else 0)


@each_release
@each_state
def test_status_and_report_tell_its_incidents(release, state):
    stored = load(release, state)
    history = History.model_validate(load(release, "history")["history"] if release in WITH_HISTORY else {})
    case = JobView(Job.from_json(stored["job"]), stored["time"] - 3600, stored["time"], history)

    for text in ("\n".join(line.text for line in status_text.job_lines(case, full=True)), render(case)):
        assert all(words in text for words in ("the loss is nan", "Hang", "Preemption", "Lost node", "Slow rank"))


def test_a_field_that_the_schema_would_drop_or_refuse_is_noticed():
    body = {"spec": {"replicas": 0, "size": 1, "template": load(RELEASES[0], "running")["job"]["spec"]["template"]}}
    assert sorted(schemas.objections(body, schemas.JOB)) == [".spec.replicas: minimum", ".spec.size: unknown"]
