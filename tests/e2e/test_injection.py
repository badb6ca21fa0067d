"""Other controllers' pods, with the sidecar injected."""

import json
import platform
import re
import sys

import pytest

from rtj.sandbox import images
from tests.e2e import deployment
from tests.e2e.cluster import REPOSITORY, wait_for
from tests.e2e.jobs import manifest

INJECT = {"rtj.dev/inject": "true"}
ENTRYPOINT_IMAGE = "rtj.local/entrypoint:1"

SCRAPE = """
import ssl, sys, urllib.error, urllib.request
tls = ssl.create_default_context(cafile="/etc/rtj/tls/ca.crt")
for token in sys.stdin.read().split():
    request = urllib.request.Request("https://rtj.rtj-system.svc/metrics", headers={"Authorization": f"Bearer {token}"})
    try:
        print(urllib.request.urlopen(request, context=tls).read().decode())
    except urllib.error.HTTPError as error:
        print("refused", error.code)
"""


def indexed_job(name, command, pods=1, annotations=(), **container):
    pod = manifest(name, command, container=container)["spec"]["template"]["spec"]
    pod |= {"restartPolicy": "Never", "subdomain": name}
    template = {"metadata": {"labels": INJECT, "annotations": dict(annotations)}, "spec": pod}
    spec = {"completionMode": "Indexed", "completions": pods, "parallelism": pods, "template": template}
    spec["backoffLimitPerIndex"] = 3  # with one count for all, three failed pods would wait 40 s
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def headless_service(name):
    spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": name}}
    return {"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": spec}


def running_pods(job):
    pods = job.cluster.get("pods", labelSelector=f"job-name={job.name}", fieldSelector="status.phase=Running")["items"]
    return {int(pod["metadata"]["labels"]["batch.kubernetes.io/job-completion-index"]): pod for pod in pods}


def wait_until_complete(job, seconds=90):
    job.cluster.kubectl("wait", "--for=condition=Complete", f"job/{job.name}", f"--timeout={seconds}s")


def scrape(cluster, *accounts):
    tokens = " ".join(cluster.kubectl("create", "token", account) for account in accounts)
    command = ("exec", "-i", deployment.NAMESPACE, "service/rtj", "--", "python", "-c", SCRAPE)
    return cluster.kubectl(*command, stdin=f"{tokens} nonsense")


@pytest.fixture
def job(job):
    yield job
    kinds = "job,service,serviceaccount,clusterrolebinding"
    for name in (job.name, f"{job.name}-bare"):
        print(job.cluster.kubectl("logs", f"--selector=job-name={name}", "--all-containers", "--prefix", check=False))
        job.cluster.kubectl("delete", kinds, name, "--ignore-not-found")
    job.cluster.kubectl("delete", "pods", "--selector=rtj.dev/inject", "--grace-period=1", "--wait=false")


def test_an_indexed_job_gets_hang_reports_scores_and_a_save_before_its_straggler_is_evicted(job):
    cluster, name = job.cluster, job.name
    (job.folder / "factors").write_text("1")
    rendezvous = f"RANK=$JOB_COMPLETION_INDEX WORLD_SIZE=3 MASTER_ADDR={name}-0.{name} MASTER_PORT=29500"
    command = ("sh", "-c", f"{rendezvous} python uneven.py && touch uploaded-$JOB_COMPLETION_INDEX")
    annotations = {"rtj.dev/evict-stragglers": "true", "rtj.dev/report-interval": "1s", "rtj.dev/hang-timeout": "4s"}
    env = [{"name": "RTJ_CHECKPOINT_PATH", "value": f"/shared/{name}/checkpoints"}]
    cluster.apply(headless_service(name), indexed_job(name, command, 3, annotations, env=env))
    cluster.kubectl("create", "serviceaccount", name)
    cluster.kubectl(
        "create", "clusterrolebinding", name, "--clusterrole=rtj-metrics", f"--serviceaccount=default:{name}"
    )
    wait_for(lambda: any((each["report"] or 0) >= 4 for each in job.log("step", rank=0)), 120, "four reports")
    nodes = {index: pod["spec"]["nodeName"] for index, pod in running_pods(job).items()}

    job.run_in_rank(2, "def fetch_batch():\n    while not Path('go').exists(): time.sleep(0.5)\nfetch_batch()")
    hang = job.wait_for_event("Hang")
    metrics = scrape(cluster, name, "default")
    (job.folder / "go").touch()
    job.wait_for_event("HangEnded")

    assert hang["involvedObject"]["kind"] == "Job"
    assert re.match(f"Rank 2 on {nodes[2]} hangs.*in fetch_batch", hang["message"], re.DOTALL)
    labels = f'{{namespace="default",owner="{name}",owner_kind="Job"}}'
    assert {f"rtj_injected_hung{labels} 1.0", f"rtj_injected_pods{labels} 3.0"} <= set(metrics.splitlines())
    assert f"rtj_injected_relative_score{labels} " in metrics
    assert metrics.splitlines()[-2:] == ["refused 403", "refused 401"]

    cluster.faults.slow(nodes[1], speed=0.25)
    assert job.wait_for_event("StragglerFound")["message"].startswith(f"Rank 1 on {nodes[1]} runs at")
    job.wait_for_event("StragglerEvicted")
    saved = int(re.search(r"\d+", job.wait_for_event("SavedAndStopped")["message"])[0])
    assert not list(job.folder.glob("uploaded-*"))
    job.wait_for_steps(count=saved + 1)
    assert nodes[1] not in {pod["spec"]["nodeName"] for pod in running_pods(job).values()}
    (job.folder / "finish").touch()

    wait_until_complete(job)
    steps = [each["step"] for each in job.log("step", rank=0)]
    assert steps == list(range(1, len(steps) + 1))
    assert len(list(job.folder.glob("uploaded-*"))) == 3


def test_an_images_own_entrypoint_and_pythonpath_survive_with_a_command_and_without(job, tmp_path):
    cluster, bare = job.cluster, job.another("bare")
    (job.folder / "own_module.py").write_text("import os\nopen('path', 'w').write(os.environ['PYTHONPATH'])")
    command = ["python", "-P", "-c", "import own_module"]
    image = images.workspace_image(
        f"{sys.prefix}/bin",
        f"/shared/{job.name}",
        images.usr_links(),
        images.ARCHITECTURES[platform.machine()],
        name=ENTRYPOINT_IMAGE,
        entrypoint=command,
    )
    (tmp_path / "image.tar").write_bytes(image)
    cluster.sandbox.load(tmp_path / "image.tar")

    cluster.apply(
        indexed_job(job.name, command, image=ENTRYPOINT_IMAGE), indexed_job(bare.name, (), image=ENTRYPOINT_IMAGE)
    )

    for each in (job, bare):
        wait_until_complete(each)
    assert (bare.folder / "path").read_text() == f"/shared/{job.name}"
    assert re.fullmatch(f"/rtj/.*:/shared/{job.name}", (job.folder / "path").read_text())
    assert "names no command" in bare.wait_for_event("NotWatched")["message"]
    assert job.events("NotWatched") == []


@pytest.mark.slow
def test_the_example_saves_before_an_eviction_and_completes(job):
    text = (REPOSITORY / "examples/inject/job.yaml").read_text()
    job.cluster.apply(text.replace("injected", job.name))
    wait_for(lambda: " loss " in job.cluster.kubectl("logs", f"--selector=job-name={job.name}", check=False), 120)

    job.cluster.kubectl("delete", "pod", running_pods(job)[1]["metadata"]["name"], "--wait=false")

    saved = re.search(r"\d+", job.wait_for_event("SavedAndStopped")["message"])[0]
    wait_until_complete(job, seconds=240)
    assert 0 < int(saved) < 400
    assert list(job.folder.glob("*-step-*400/manifest.json"))


def test_only_labelled_pods_are_touched_and_an_absent_operator_blocks_nothing(job):
    cluster, namespace = job.cluster, job.name

    def is_injected(in_namespace, **labels):
        containers = [{"name": "main", "image": "i", "command": ["python", "train.py"]}]
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p", "labels": labels}}
        creation = ("create", f"--namespace={in_namespace}", "--dry-run=server", "--output=json", "--filename=-")
        made = json.loads(cluster.kubectl(*creation, stdin=json.dumps(pod | {"spec": {"containers": containers}})))
        return [each["name"] for each in made["spec"].get("initContainers", [])] == ["rtj-sidecar"]

    cluster.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": INJECT}})
    cluster.kubectl("wait", "--for=create", f"--namespace={namespace}", "serviceaccount/default")
    assert [is_injected("default"), is_injected("default", **INJECT)] == [False, True]
    assert [is_injected(namespace), is_injected(namespace, **INJECT)] == [True, True]
    assert not is_injected(namespace, **{"rtj.dev/inject": "false"})
    alone = {"pod": {"volumes": []}, "container": {"volumeMounts": [], "workingDir": "/"}, "replicas": 1}
    document = manifest(job.name, ("sleep", "600"), **alone)
    cluster.apply(document | {"metadata": {"name": job.name, "namespace": namespace}})
    cluster.kubectl("wait", "--for=condition=Running", f"--namespace={namespace}", f"rtj/{job.name}")

    with deployment.stopped(cluster):
        assert [is_injected("default"), is_injected("default", **INJECT), is_injected(namespace)] == [False] * 3
        cluster.kubectl("delete", "namespace", namespace, "--timeout=60s")
