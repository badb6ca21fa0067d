"""What users rely on the sandbox for."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from rtj.sandbox import WORKSPACE_IMAGE, Sandbox, programs
from rtj.sandbox.faults import SPOT_TAINT
from tests.e2e.cluster import REPOSITORY, RTJ, Cluster, wait_for

LABEL = "sandbox-test"
SYSTEM_PYTHON = Path(f"/usr/bin/python{sysconfig.get_python_version()}")

starts_own_sandbox = pytest.mark.skipif("RTJ_TEST_SANDBOX" in os.environ, reason="a sandbox is running already")


def container(name: str, *command: str, image: str = WORKSPACE_IMAGE) -> dict[str, Any]:
    return {
        "name": name,
        "image": image,
        "command": command,
        "securityContext": {"readOnlyRootFilesystem": True},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }


def pod(name: str, *containers: dict[str, Any], **spec: Any) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {LABEL: name}},
        "spec": {
            "containers": containers,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": 1,
            "securityContext": {"runAsUser": 65532, "runAsGroup": 65532},
            "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}],
            **spec,
        },
    }


def web_server(name: str, node: str) -> dict[str, Any]:
    return pod(name, container("main", "python", "-m", "http.server", "--directory=/shared", "8000"), nodeName=node)


def start(cluster: Cluster, *pods: dict[str, Any]) -> None:
    cluster.apply(*pods)
    cluster.kubectl("wait", "--for=condition=Ready", "--timeout=60s", *(f"pod/{p['metadata']['name']}" for p in pods))


def python_in(cluster: Cluster, name: str, code: str, container: str = "main") -> str:
    return cluster.kubectl("exec", name, "--container", container, "--", "python", "-c", code).strip()


def dial(cluster: Cluster, client: str, host: str) -> str:
    """Return "connected", or the name of the error."""
    code = f"""
import socket
try: socket.create_connection(({host!r}, 8000), timeout=1); print("connected")
except OSError as error: print(type(error).__name__)
"""
    return python_in(cluster, client, code)


def address_of(cluster: Cluster, name: str) -> str:
    return cluster.get("pods", name)["status"]["podIP"]


def processes_in(pid_namespace: str) -> list[str]:
    found = []
    for link in Path("/proc").glob("[0-9]*/ns/pid"):
        with contextlib.suppress(OSError):
            if os.readlink(link) == pid_namespace and "\nState:\tZ" not in (link.parents[1] / "status").read_text():
                found.append(link.parents[1].name)
    return found


@pytest.fixture
def tidy(cluster: Cluster) -> Iterator[None]:
    yield
    cluster.heal()
    cluster.kubectl("delete", "pods,services", "--selector", LABEL, "--force", "--wait=false")


@starts_own_sandbox
def test_ctrl_c_during_up_leaves_nothing_behind(tmp_path: Path) -> None:
    sandbox = Sandbox(tmp_path / "sandbox")
    command = [RTJ, "sandbox", "up", "--nodes=1", "--no-chart"]
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    up = subprocess.Popen(
        ["env", "--default-signal=INT", f"RTJ_SANDBOX_DIR={sandbox.path}", *command], stderr=subprocess.PIPE, text=True
    )
    try:
        wait_for((sandbox.logs / "node1-containerd.log").exists, 240, "a node to boot")
        first_pid = (sandbox.path / "cluster/process").read_text().split()[0]
        namespace = os.readlink(f"/proc/{first_pid}/ns/pid")
        assert processes_in(namespace)
        up.send_signal(signal.SIGINT)
        complaint = up.communicate(timeout=60)[1]

        assert up.returncode == 130
        assert "Traceback" not in complaint
        assert not processes_in(namespace)
        assert not sandbox.path.exists()
    finally:
        up.kill()
        up.wait()
        sandbox.down(purge=True)


@pytest.mark.slow
@starts_own_sandbox
@pytest.mark.skipif(os.geteuid() != 0, reason="the other tests already run as an ordinary user")
@pytest.mark.skipif(not SYSTEM_PYTHON.exists(), reason="needs a Python that every user can run")
def test_an_ordinary_user_runs_a_sandbox_from_a_private_home(tmp_path: Path) -> None:
    programs.fetch(programs.cache_folder(), print)
    uid, home = 54321, tmp_path / "home"
    checkout = home / "my checkout"
    for package in ("operator/rtj", "trainer_sidecar"):
        shutil.copytree(REPOSITORY / package, checkout / Path(package).name)
    subprocess.run([SYSTEM_PYTHON, "-m", "venv", "--without-pip", home / "venv"], check=True)
    (next(home.glob("venv/lib/*/site-packages")) / "rtj.pth").write_text("/mnt/my checkout\n/mnt/libraries\n")
    for folder in ("libraries", ".cache/rtj"):
        (home / folder).mkdir(parents=True)
    script = "python -c 'import rtj' && mkdir /shared/out && mkdir -m 700 /shared/own && touch /shared/own/file"
    (home / "pod.json").write_text(json.dumps(pod("writer", container("main", "sh", "-c", script))))
    (tmp_path / "passwd").write_text(f"root:x:0:0::/:/bin/sh\ntester:x:{uid}:{uid}::/mnt:/bin/sh\n")
    (tmp_path / "subids").write_text("tester:1800000000:65536\n")
    subprocess.run(["chown", "-R", f"{uid}:{uid}", home], check=True)
    home.chmod(0o700)
    session = """
        rtj() { venv/bin/python -c 'from rtj.cli.main import main; main()' "$@"; }
        trap 'rtj sandbox down --purge' EXIT
        rtj sandbox up --nodes 1 --no-chart
        eval "$(rtj sandbox env)"
        kubectl apply --filename pod.json
        kubectl wait pod/writer --for=jsonpath={.status.phase}=Succeeded --timeout=60s
        echo reply >"$RTJ_SHARED/out/reply"
        rtj sandbox down
        cat "$RTJ_SHARED/out/reply"
    """
    # The user exists only in this mount namespace, so the host's accounts stay as they are.
    become_user = f"""
        mount --bind passwd /etc/passwd; mount --bind subids /etc/subuid; mount --bind subids /etc/subgid
        mount --bind {shlex.quote(sysconfig.get_path("purelib"))} home/libraries
        mount --bind {shlex.quote(str(programs.cache_folder().parent))} home/.cache/rtj
        mount --rbind home /mnt; cd /mnt
        exec setpriv --reuid {uid} --regid {uid} --clear-groups env -i HOME=/mnt PATH=/usr/bin:/bin sh -ec "$0"
    """

    result = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", become_user, session], cwd=tmp_path, capture_output=True, text=True
    )

    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("reply\n")
    assert not (home / ".local/state/rtj/sandbox").exists()


def test_workers_have_gpus_and_the_operators_node_takes_no_jobs(cluster: Cluster) -> None:
    nodes = {node["metadata"]["name"]: node for node in cluster.get("nodes")["items"]}

    gpus = {name: node["status"]["allocatable"].get("nvidia.com/gpu") for name, node in nodes.items()}
    assert gpus == {"node1": "1", "node2": "1", "node3": "1", "node4": "1", "operator": None}
    assert [taint["effect"] for taint in nodes["operator"]["spec"]["taints"]] == ["NoSchedule"]


def test_a_second_up_is_refused_and_harms_nothing(cluster: Cluster) -> None:
    result = subprocess.run([RTJ, "sandbox", "up"], env=cluster.env, capture_output=True, text=True)

    assert result.returncode == 1
    assert result.stderr == f"A sandbox is already running in {cluster.sandbox.path}: run `rtj sandbox down` first.\n"
    assert cluster.kubectl("get", "--raw=/readyz") == "ok"


@pytest.mark.usefixtures("tidy")
def test_a_pod_runs_the_callers_python_and_shares_files_with_the_caller(cluster: Cluster) -> None:
    folder = cluster.shared / f"exchange-{os.getpid()}"
    folder.mkdir()
    (folder / "question").write_text("ping")
    script = f"""
import pathlib, shutil, sys, rtj, trainer_sidecar
folder = pathlib.Path("/shared/{folder.name}")
(folder / "answer").write_text((folder / "question").read_text() + " pong")
print(sys.prefix, shutil.which("torchrun"), rtj.__file__, sep="\\n")
"""
    cluster.apply(pod("script", container("main", "python", "-c", script)))
    wait_for(lambda: cluster.get("pods", "script")["status"]["phase"] in ("Succeeded", "Failed"), 60, "the script")

    expected = [sys.prefix, str(RTJ.with_name("torchrun")), str(REPOSITORY / "operator/rtj/__init__.py")]
    assert cluster.kubectl("logs", "script").splitlines() == expected
    assert (folder / "answer").read_text() == "ping pong"


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.usefixtures("tidy")
def test_one_pod_mixes_the_real_image_with_the_workspace(cluster: Cluster, real_image: str) -> None:
    sidecar = container("real", "sleep", "infinity", image=real_image)
    start(cluster, pod("mixed", sidecar, container("main", "sleep", "infinity")))
    code = """
import importlib.util, os, sys, rtj
print(sys.prefix, bool(importlib.util.find_spec("torch")), os.path.ismount("/usr"))
"""

    assert python_in(cluster, "mixed", code, container="real") == "/opt/rtj False False"
    assert python_in(cluster, "mixed", code) == f"{sys.prefix} True True"


@pytest.mark.slow
@pytest.mark.usefixtures("tidy")
def test_a_partition_silences_a_service_until_it_heals(cluster: Cluster) -> None:
    spec = {"selector": {LABEL: "server"}, "ports": [{"port": 8000}]}
    cluster.apply(
        {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web", "labels": {LABEL: ""}}, "spec": spec}
    )
    start(cluster, web_server("server", "node1"), web_server("client", "node2"))
    wait_for(lambda: dial(cluster, "client", "web.default.svc") == "connected", 60, "the service")

    cluster.run(RTJ, "sandbox", "fault", "partition", "node1")
    assert dial(cluster, "client", "web.default.svc") == "TimeoutError"

    cluster.run(RTJ, "sandbox", "fault", "heal", "node1")
    wait_for(lambda: dial(cluster, "client", "web.default.svc") == "connected", 60, "the same pod to answer again")


@pytest.mark.slow
@pytest.mark.usefixtures("tidy")
def test_a_powered_off_node_falls_silent_and_reboots_with_its_gpu(cluster: Cluster) -> None:
    start(cluster, web_server("victim", "node3"), web_server("peer", "node2"))
    victim = address_of(cluster, "victim")
    wait_for(lambda: dial(cluster, "peer", victim) == "connected", 60, "the victim to listen")

    cluster.faults.power_off("node3")
    assert dial(cluster, "peer", victim) == "TimeoutError"

    cluster.faults.heal("node3")
    on_gpu = container("main", "sleep", "infinity") | {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    start(cluster, pod("successor", on_gpu, nodeSelector={"kubernetes.io/hostname": "node3"}))
    wait_for(lambda: cluster.get("pods", "victim")["status"]["phase"] == "Failed", 60, "the victim to be found dead")


@pytest.mark.usefixtures("tidy")
def test_a_preemption_taints_and_evicts_and_can_be_called_off(cluster: Cluster) -> None:
    farewell = cluster.shared / f"farewell-{os.getpid()}"
    script = f"trap 'touch /shared/{farewell.name}; exit' TERM; sleep infinity & wait"
    start(
        cluster,
        pod("doomed", container("main", "sh", "-c", script), nodeName="node4", terminationGracePeriodSeconds=30),
    )

    with ThreadPoolExecutor() as pool:
        powered_off = pool.submit(cluster.faults.preempt, "node4", notice=90)
        wait_for(farewell.exists, 60, "the pod's SIGTERM")
        doomed = cluster.get("nodes", "node4")["spec"]
        cluster.faults.heal("node4")

    assert SPOT_TAINT in doomed["taints"]
    assert doomed["unschedulable"]
    assert not powered_off.result()
    assert not cluster.get("nodes", "node4")["spec"].keys() & {"taints", "unschedulable"}


@pytest.mark.slow
@pytest.mark.usefixtures("tidy")
def test_a_preempted_node_loses_power_when_the_notice_ends(cluster: Cluster) -> None:
    boot_before = cluster.get("nodes", "node4")["status"]["nodeInfo"]["bootID"]

    cluster.run(RTJ, "sandbox", "fault", "preempt", "node4", "--notice", "500ms")
    cluster.run(RTJ, "sandbox", "fault", "heal", "node4")

    assert cluster.get("nodes", "node4")["status"]["nodeInfo"]["bootID"] != boot_before


@pytest.mark.slow
@pytest.mark.usefixtures("tidy")
def test_a_slow_node_keeps_interrupting_new_processes_until_it_heals(cluster: Cluster) -> None:
    count_interruptions = """
import signal, time
seen = []
signal.signal(signal.SIGCONT, lambda *_: seen.append(1))
time.sleep(1)
print(len(seen))
"""
    cluster.faults.slow("node1", speed=0.5)
    start(cluster, web_server("slowed", "node1"), web_server("healthy", "node2"))

    assert int(python_in(cluster, "slowed", count_interruptions)) > 0
    assert int(python_in(cluster, "healthy", count_interruptions)) == 0
    cluster.faults.heal("node1")
    assert int(python_in(cluster, "slowed", count_interruptions)) == 0


@pytest.mark.slow
@pytest.mark.usefixtures("tidy")
def test_a_sick_node_rejects_pods_and_heals(cluster: Cluster) -> None:
    def health() -> tuple[str, str, bool]:
        status = cluster.get("nodes", "node2")["status"]
        conditions = {condition["type"] for condition in status["conditions"]}
        return status["capacity"]["nvidia.com/gpu"], status["allocatable"]["nvidia.com/gpu"], "Sick" in conditions

    on_gpu = container("main", "sleep", "infinity") | {"resources": {"limits": {"nvidia.com/gpu": 1}}}
    cluster.faults.reject_pods("node2")
    cluster.apply(pod("rejected", on_gpu, nodeSelector={"kubernetes.io/hostname": "node2"}))
    wait_for(
        lambda: cluster.get("pods", "rejected")["status"].get("reason") == "OutOfnvidia.com/gpu", 60, "a rejection"
    )

    cluster.faults.set_condition("node2", "Sick", True)
    cluster.faults.drop_gpus("node2")
    assert health() == ("1", "0", True)

    cluster.faults.heal("node2")
    assert health() == ("1", "1", False)
    start(cluster, pod("admitted", on_gpu, nodeName="node2"))
