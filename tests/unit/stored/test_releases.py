"""An upgrade finds the jobs of every earlier release in the cluster. If one of these fails, change the code."""

import json

import pytest

from rtj.api.history import History
from rtj.api.spec import JobSpec
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.manifests.injection import inject
from rtj.manifests.pod import build_pod
from rtj.policy.decide import decide
from rtj.policy.observed_state import ClusterState, ObservedState, PodLink
from rtj.report import status_text
from rtj.report.html.page import render
from rtj.report.job_view import JobView
from tests.unit.api import schemas
from tests.unit.stored.record import SIDECAR
from tests.unit.stored.releases import RELEASES, admitted, load
from trainer_sidecar.protocol.pod import PodReport
from trainer_sidecar.protocol.wire import decode

each_release = pytest.mark.parametrize("release", RELEASES)
each_state = pytest.mark.parametrize("state", ["running", "finished"])


def as_given(model):
    """Without the defaults of fields that came later."""
    return model.model_dump(mode="json", by_alias=True, exclude_unset=True)


def test_no_release_has_been_removed():
    assert {"with_histories", "cdfe312"} <= set(RELEASES)


@each_release
@each_state
def test_a_job_opens_whole_and_can_be_written_again(release, state):
    body = load(release, state)["job"]
    job = Job.from_json(body)

    assert as_given(JobSpec.model_validate(body["spec"])) == body["spec"]
    assert as_given(job.status) == body["status"]
    assert list(schemas.violations(body, schemas.JOB)) == []
    assert list(schemas.violations(body | {"status": job.status.to_json()}, schemas.JOB)) == []
    for change in ({"suspend": True}, {"spares": 2}):
        assert admitted(body | {"spec": body["spec"] | change}, old=body) == {"allowed": True, "warnings": []}


@each_release
def test_a_history_opens_whole(release):
    body = load(release, "history")

    assert as_given(History.model_validate(body["history"])) == body["history"]
    assert list(schemas.violations(body, schemas.HISTORY)) == []


@each_release
@each_state
@pytest.mark.parametrize("have_connected", [False, True])
def test_a_new_operator_restarts_nothing(release, state, have_connected):
    stored = load(release, state)
    job, pods, now = Job.from_json(stored["job"]), [Pod.from_json(each) for each in stored["pods"]], stored["time"] + 1
    links = {
        uid: PodLink(decode(json.dumps(each), PodReport)) for uid, each in stored["reports"].items() if have_connected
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
def test_status_and_report_show_its_incidents(release, state):
    stored = load(release, state)
    history = History.model_validate(load(release, "history")["history"])
    case = JobView(Job.from_json(stored["job"]), stored["time"] - 3600, stored["time"], history)

    for text in ("\n".join(line.text for line in status_text.job_lines(case, full=True)), render(case)):
        assert all(words in text for words in ("the loss is nan", "Hang", "Preemption", "Lost node", "Slow rank"))


@each_release
def test_a_new_pod_starts_that_releases_image_as_that_release_did(release):
    """A running job keeps its sidecar image, so today's pod may add to what that image was given, but not change it."""
    stored = load(release, "running")
    old = stored["pods"][0]["spec"]
    new = build_pod(Job.from_json(stored["job"]), SIDECAR, "replacement", node_rank=0, first_attempt=9)["spec"]
    [old_sidecar], [new_sidecar] = old["initContainers"], new["initContainers"]

    assert new["containers"][0]["command"] == old["containers"][0]["command"]
    assert f" {' '.join(old_sidecar['command'])} " in new_sidecar["command"][-1]  # now below a shell
    assert [each for each in old["volumes"] if each not in new["volumes"]] == []
    for before, after in ((old_sidecar, new_sidecar), (old["containers"][0], new["containers"][0])):
        for field in ("env", "volumeMounts"):
            assert [each for each in before[field] if each not in after[field]] == []


def test_an_injected_pod_starts_the_supervisor_by_the_released_names():
    def wrapper(*command):
        pod = {"metadata": {}, "spec": {"containers": [{"name": "trainer", "command": list(command)}]}}
        return " ".join(inject(pod, SIDECAR)[0]["spec"]["containers"][0]["command"])

    assert "/rtj/lib/trainer_sidecar/supervisor/start.sh" in wrapper("torchrun", "train.py")
    # In pieces, so that renaming the module does not rename it here too.
    assert f"from {'.'.join(('trainer_sidecar', 'supervisor', 'main'))} import main" in wrapper("python", "train.py")


def test_a_field_that_the_schema_would_drop_or_refuse_is_noticed():
    body = {"spec": {"replicas": 0, "size": 1, "template": load(RELEASES[0], "running")["job"]["spec"]["template"]}}
    assert sorted(schemas.violations(body, schemas.JOB)) == [".spec.replicas: minimum", ".spec.size: unknown"]
