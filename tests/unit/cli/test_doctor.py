"""`rtj doctor`. The dry runs' answers are as a real API server words them."""

import copy
import json
from pathlib import Path

import pytest
import yaml

from rtj.api import crd
from rtj.cli.doctor import cluster, dry_runs
from tests.unit.cli.fake_cluster import FORBIDDEN, run

CHART = Path(__file__).parents[3] / "charts/rtj"
GPU = "nvidia.com/gpu"
DENIED = 'admission webhook "jobs.rtj.dev" denied the request: '
SCHEMAS = {
    f"dev.rtj.v1alpha1.{spec['names']['kind']}": spec["versions"][0]["schema"]["openAPIV3Schema"]
    for spec in (define()["spec"] for define in crd.DEFINITIONS.values())
}
JOB = """\
apiVersion: rtj.dev/v1alpha1
kind: ResilientTrainingJob
metadata: {name: gpt}
spec:
  replicas: 2
  checkpoint: {path: /shared/gpt}
  template:
    spec:
      volumes: [{name: shared, persistentVolumeClaim: {claimName: shared}}]
      containers:
        - name: trainer
          image: mine
          command: [python, train.py]
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts: [{name: shared, mountPath: /shared}]
"""


def node(name, gpus="8", ready="True"):
    amounts = {GPU: gpus, "cpu": "64", "memory": "512Gi", "pods": "110"}
    conditions = [{"type": "Ready", "status": ready}]
    return {
        "metadata": {"name": name},
        "status": {"capacity": amounts, "allocatable": amounts, "conditions": conditions},
    }


def claim(mode="ReadWriteMany", phase="Bound"):
    return {"metadata": {}, "spec": {"accessModes": [mode], "storageClassName": "late"}, "status": {"phase": phase}}


def operator(ready=1):
    template = {"spec": {"containers": [{}]}}
    return {"metadata": {"namespace": "rtj-system"}, "spec": {"template": template}, "status": {"readyReplicas": ready}}


def quota(hard, used="0", **scopes):
    key = f"requests.{GPU}"
    return [{"metadata": {"name": "q"}, "spec": {"hard": {key: hard}, **scopes}, "status": {"used": {key: used}}}]


def gpu_pod(node, job=""):
    spec = {"nodeName": node, "containers": [{"resources": {"limits": {GPU: 1}}}]}
    return {"metadata": {"namespace": "ns", "labels": {"rtj.dev/job-name": job}}, "spec": spec}


class DoctorCluster:
    """A healthy cluster. A key of `answers` is the end of a path, with the method in front unless that is GET."""

    def __init__(self, folder):
        self.file, self.sent = folder / "job.yaml", []
        self.answers = {
            "/version": {"gitVersion": "v1.31.2-eks-7f9249a"},
            "/openapi/v3/apis/rtj.dev/v1alpha1": {"components": {"schemas": SCHEMAS}},
            "/apis/rtj.dev/v1alpha1": {"resources": [{"name": name} for name in crd.DEFINITIONS]},
            "/deployments": [operator()],
            "/nodes": [node("n1"), node("n2")],
            "/pods": [],
            "/secrets": [],
            "/resourcequotas": [],
            "/storageclasses": [],
            "/persistentvolumeclaims/shared": claim(),
            "POST/selfsubjectaccessreviews": {"status": {"allowed": True}},
            "POST/resilienttrainingjobs": lambda body: (400, DENIED) if body == dry_runs.BAD_JOB else body,
            "PATCH/gpt": lambda body: body,
            "POST/pods": lambda body: {"spec": {"initContainers": [{"name": "rtj-sidecar"}], **body["spec"]}},
        }

    def rtj(self, text=None, *arguments):
        if text is not None:
            self.file.write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(self._answer, "doctor", *(["-f", self.file] if text is not None else []), *arguments)

    def problems(self, text=JOB, *arguments):
        """Run the doctor, and return every result other than ok as one text."""
        result = self.rtj(text, "-o", "json", *arguments)
        found = [each for each in json.loads(result.out)["items"] if each["verdict"] != "ok"]
        assert result.code == any(each["verdict"] == "failed" for each in found)
        assert all(each["remedy"] for each in found if each["verdict"] != "skipped")
        return "\n".join(f"{each['verdict']} {each['check']}: {each['message']} {each['remedy']}" for each in found)

    def _answer(self, method, path, body, query):
        assert method == "GET" or query.get("dryRun") == "All" or path.endswith("reviews"), "it changes nothing"
        self.sent.append(body)
        for key, answer in self.answers.items():
            wanted, slash, ending = key.partition("/")
            if method == (wanted or "GET") and path.endswith(slash + ending):
                return answer(body) if callable(answer) else answer
        return 404, "not found"


@pytest.fixture
def fake(tmp_path):
    return DoctorCluster(tmp_path)


def with_pod(**fields):
    job = yaml.safe_load(JOB)
    job["spec"]["template"]["spec"].update(fields)
    return yaml.safe_dump(job)


def test_a_healthy_cluster_and_a_valid_manifest_pass(fake):
    result = fake.rtj(JOB)

    assert result.code == 0 and result.out.endswith("0 failures, 0 warnings, 0 skipped.\n")
    assert "16 GPUs on 2 ready nodes" in result.out and "2 of 2 nodes fit" in result.out


def test_the_doctors_constants_match_the_chart():
    assert (
        yaml.safe_load((CHART / "values.yaml").read_text())["sidecar"]["resources"] == dry_runs.CHART_SIDECAR_RESOURCES
    )
    oldest = yaml.safe_load((CHART / "Chart.yaml").read_text())["kubeVersion"]
    assert oldest == ">={}.{}.0-0".format(*cluster.OLDEST_KUBERNETES)


def older_schemas():
    schemas = copy.deepcopy(SCHEMAS)
    status = schemas["dev.rtj.v1alpha1.ResilientTrainingJob"]["properties"]["status"]
    del status["properties"]["incidents"]["items"]["properties"]["cause"]
    return {"components": {"schemas": schemas}}


CRASHING = {"status": {"containerStatuses": [{"state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"/version": {"gitVersion": "v1.28.9"}}, "failed version: Kubernetes v1.28.9 is too old"),
        ({"/apis/rtj.dev/v1alpha1": (404, "")}, "failed CRDs: The cluster does not know rtj's kinds. Install"),
        (
            {"/apis/rtj.dev/v1alpha1": {"resources": [{"name": "resilienttrainingjobs"}]}},
            "histories.rtj.dev is missing",
        ),
        ({"/openapi/v3/apis/rtj.dev/v1alpha1": older_schemas()}, "it lacks status.incidents.cause."),
        ({"/deployments": []}, "failed operator: There is no operator"),
        ({"/deployments": [operator(0)], "/pods": [CRASHING]}, "failed operator: It is not ready (CrashLoopBackOff)"),
        ({"POST/resilienttrainingjobs": {}}, "failed webhooks: The webhook for jobs does not answer"),
        ({"POST/pods": dry_runs.INJECTED_POD}, "failed webhooks: The webhook for pods does not answer"),
        ({"POST/selfsubjectaccessreviews": {"status": {"allowed": False}}}, "warning rights: In the namespace ns"),
        ({"/nodes": [node("n1", gpus="0")]}, "warning GPUs: None of the 1 node has a GPU"),
        ({"/nodes": [node("n1"), node("n2", ready="Unknown")]}, "warning GPUs: n2 is not ready"),
    ],
)
def test_it_finds_what_is_wrong_with_an_installation(fake, changes, words):
    fake.answers |= changes

    assert words in fake.problems(None)


@pytest.mark.parametrize(
    ("roles", "warns"), [(["standby", "standby"], True), (["standby", "leader"], False), ([None, "standby"], False)]
)
def test_it_warns_if_no_replica_leads(fake, roles, warns):
    fake.answers["/pods"] = [{"metadata": {"labels": {"rtj.dev/role": role} if role else {}}} for role in roles]

    assert ("warning operator: Its pods are up, but none leads" in fake.problems(None)) == warns


def test_what_the_user_may_not_see_is_skipped_and_fails_nothing(fake):
    open_to_all = ("/version", "/v1alpha1", "reviews")
    fake.answers |= {key: FORBIDDEN for key in fake.answers if not key.endswith(open_to_all)}

    problems = fake.problems().splitlines()

    assert {line.split()[0] for line in problems} == {"skipped"} and len(problems) == 9


ONLY_FOR_URGENT = {"matchExpressions": [{"scopeName": "PriorityClass", "operator": "In", "values": ["urgent"]}]}
SHARED = "/persistentvolumeclaims/shared"
INSECURE = 403, 'pods "x" is forbidden: violates PodSecurity "restricted:latest"'


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({SHARED: (404, "")}, "failed objects: There is no PersistentVolumeClaim shared in the namespace ns."),
        ({SHARED: claim("ReadWriteOnce")}, "failed claims: The claim shared is ReadWriteOnce, so 2 pods"),
        ({SHARED: claim("ReadOnlyMany")}, "failed claims"),
        ({SHARED: claim(phase="Pending")}, "warning claims: The claim shared is not bound"),
        ({"/nodes": [node("n1"), node("n2", gpus="4")]}, "failed room: The job asks for 2 pods of 8 GPUs; 1 of 2"),
        ({"/nodes": [node("n1")], "/apis/karpenter.sh": {"kind": "APIGroup"}}, "warning room"),
        ({"/api/v1/pods": [gpu_pod("n1")]}, "The cluster is busy now"),
        (
            {"/resourcequotas": quota("8")},
            f"failed quota: The quota q allows 1 of the 2 pods that it needs, by requests.{GPU}",
        ),
        ({"/resourcequotas": quota("24", used="16")}, "warning quota: The quota q has room for 1 of its 2"),
        ({"/resourcequotas": quota("16")}, "and no more"),
        ({"POST/pods": INSECURE}, "failed pods: The cluster would refuse its pods: violates PodSecurity"),
        ({"/gpt": {"status": {"phase": "Failed"}}}, "applying this would not run it again"),
    ],
)
def test_it_finds_what_the_cluster_lacks_for_a_job(fake, changes, words):
    fake.answers = changes | {key: value for key, value in fake.answers.items() if key not in changes}

    assert words in fake.problems()


@pytest.mark.parametrize(
    "changes",
    [
        {"/api/v1/pods": [gpu_pod("n1", job="gpt")], "/gpt": {"status": {"phase": "Running"}}},
        {"/resourcequotas": quota("0", scopeSelector=ONLY_FOR_URGENT)},
        {"/resourcequotas": quota("0", scopes=["Terminating"])},
        {
            SHARED: claim(phase="Pending"),
            "/storageclasses": [{"metadata": {"name": "late"}, "volumeBindingMode": "WaitForFirstConsumer"}],
        },
    ],
)
def test_harmless_differences_bring_no_warning(fake, changes):
    fake.answers = changes | {key: value for key, value in fake.answers.items() if key not in changes}

    assert fake.problems() == ""


def test_it_looks_for_all_that_the_pod_refers_to_unless_optional_or_in_the_manifest(fake):
    fake.answers["/configmaps/settings"] = {"data": {"lr": "1"}}
    env = [
        {"name": "A", "valueFrom": {"secretKeyRef": {"name": "token", "key": "k"}}},
        {"name": "B", "valueFrom": {"secretKeyRef": {"name": "extra", "key": "k", "optional": True}}},
        {"name": "C", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "rate"}}},
    ]
    init = {"name": "init", "env": env, "envFrom": [{"configMapRef": {"name": "beside"}}]}
    job = with_pod(
        initContainers=[init], serviceAccountName="sa", priorityClassName="high", imagePullSecrets=[{"name": "pull"}]
    )

    problems = fake.problems(f"{job}---\nkind: ConfigMap\nmetadata: {{name: beside}}\n")

    assert [line.partition(".")[0] for line in problems.splitlines()] == [
        "failed objects: There is no Secret token in the namespace ns",
        "failed objects: The ConfigMap settings has no key rate",
        "failed objects: There is no ServiceAccount sa in the namespace ns",
        "failed objects: There is no PriorityClass high",
        "warning objects: There is no Secret pull in the namespace ns, to pull images with",
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (JOB.replace("/shared/gpt", "/tmp/gpt"), "failed checkpoints: /tmp/gpt is on no volume"),
        (JOB.replace("  checkpoint: {path: /shared/gpt}\n", ""), "warning checkpoints"),
        (with_pod(volumes=[{"name": "shared", "hostPath": {"path": "/x"}}]), "is on a hostPath volume"),
        (JOB.replace("mountPath: /shared", "mountPath: /rtj"), "rtj needs /rtj for itself"),
        (JOB.replace("  replicas: 2", "  replicas: 1\n  replicas: 2"), "Line 5: replicas is given again"),
        (JOB.replace("v1alpha1", "v1"), "Write apiVersion: rtj.dev/v1alpha1"),
        (JOB.replace("replicas: 2", "replicas: two"), "It is not a valid job: spec.replicas"),
        (with_pod(volumes="shared"), "has the wrong type"),
    ],
)
def test_it_finds_what_is_wrong_with_a_manifest(fake, text, words):
    assert words in fake.problems(text)


def test_a_refusal_is_cut_to_what_the_user_can_fix(fake):
    wrong = 'spec.replicas: Invalid value: "string": spec.replicas in body must be of type integer: "string"'
    noise = "<nil>: Invalid value: null: some validation rules were not checked because the object was invalid"
    fake.answers["POST/resilienttrainingjobs"] = (
        422,
        f'ResilientTrainingJob.rtj.dev "gpt" is invalid: [{wrong}, {noise}]',
    )

    assert f"failed manifest: The cluster would refuse it: {wrong}. Correct" in fake.problems()


def test_a_namespace_in_the_manifest_counts_and_may_not_differ_from_the_option(fake):
    fake.answers["/namespaces/team/resourcequotas"] = quota("0")
    del fake.answers["/resourcequotas"]
    text = JOB.replace("{name: gpt}", "{name: gpt, namespace: team}")

    assert "failed quota" in fake.problems(text)
    assert "and -n names other" in fake.problems(text, "-n", "other")


def test_values_are_sent_as_kubectl_would_send_them(fake):
    fake.rtj(JOB + "          args: [1, 1e-4, y, '2', 2026-01-01, 1:30]\n")

    [job] = [each for each in fake.sent if each and each.get("metadata", {}).get("name") == "gpt"]
    assert job["spec"]["template"]["spec"]["containers"][0]["args"] == [1, 0.0001, True, "2", "2026-01-01", "1:30"]


@pytest.mark.parametrize(
    "data",
    [
        JOB.replace("\n", "\r\n").encode("utf-8-sig"),
        JOB.encode("utf-16"),
        f"---\n# Nothing.\n---\n{JOB}...\n",
        json.dumps({"kind": "List", "items": [yaml.safe_load(JOB) | {"status": {"phase": "?"}}]}),
    ],
)
def test_it_reads_files_as_people_save_them(fake, data):
    assert fake.problems(data) == ""


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "which is empty"),
        ("apiVersion: kubeflow.org/v1\nkind: PyTorchJob\n", "`rtj convert` makes one"),
        (JOB.replace("  replicas", "\treplicas"), "job.yaml:5: this is not YAML: indent with spaces"),
        (f"# caf\xe9\n{JOB}".encode("latin-1"), "job.yaml:1: this is not UTF-8"),
        (f"{JOB}---\nstray words\n", "job.yaml:17: this document has no kind"),
        (JOB.replace("name: gpt", "name: 7"), "must be text"),
    ],
)
def test_a_file_that_is_no_manifest_gets_one_sentence(fake, data, words):
    result = fake.rtj(data)

    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1) and words in result.err
