import asyncio
from types import SimpleNamespace

from rtj.cluster.jobs import Job
from rtj.cluster.signals import SignalTable
from rtj.control.cache import Cache
from rtj.control.pod_writer import NetworkPolicies, PodCreator, PodGroups
from rtj.kube.errors import ApiError
from rtj.policy.decision import NewPod
from tests.unit.control.bodies import job
from tests.unit.stored.record import SIDECAR

METRICS = {"ports": [{"port": 9100}]}
BODY = job("gpt")
BODY["spec"]["template"]["spec"]["containers"][0]["command"] = ["python", "train.py"]
JOB = Job.from_json(BODY)


def create_two_pods(extra_ingress, refused_kind=None):
    """Make one pod, and then another. Return what was written, and the refusal that stands."""
    written = []

    async def write(body):
        if body["kind"] == refused_kind:
            raise ApiError(403, {"message": "forbidden"})
        written.append(body)
        stamps = {"uid": str(len(written)), "resourceVersion": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}
        return body | {"metadata": body["metadata"] | stamps}

    api = SimpleNamespace(request=lambda _, path, body, **query: write(body), apply=lambda path, body: write(body))
    events = SimpleNamespace(emit=lambda *_: None, emit_for_pods=lambda *_: None)
    cache, policies = Cache(SignalTable(), lambda key: None), NetworkPolicies(api, extra_ingress)
    creator = PodCreator(api, cache, events, PodGroups(api, None), policies, SIDECAR)
    for node_rank in range(2):
        asyncio.run(creator.create(JOB, [NewPod(f"gpt-{node_rank}", node_rank, 1)], SIDECAR.image))
    return written, creator.refusal_of(JOB)


def test_a_jobs_policy_comes_once_before_its_pods_and_lets_in_only_them():
    (policy, *pods), _ = create_two_pods([METRICS])

    own = policy["spec"]["podSelector"]
    assert [own["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods] == [True, True]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}, METRICS]


def test_there_is_no_policy_unless_it_is_asked_for():
    assert [each["kind"] for each in create_two_pods(None)[0]] == ["Pod", "Pod"]


def test_no_pod_is_made_while_its_policy_is_refused():
    written, refusal = create_two_pods([], refused_kind="NetworkPolicy")

    assert (written, refusal.message) == ([], "the job's NetworkPolicy can't be written: forbidden")
