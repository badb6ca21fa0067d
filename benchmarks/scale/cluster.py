"""A sandbox with the simulator in it, and the gauges on its operator."""

import contextlib
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import gauges
from benchmarks.sandboxes import given_or_temporary
from rtj.sandbox import WORKSPACE_IMAGE, Sandbox
from rtj.sandbox.chart import NAMESPACE, RELEASE

_WRITES = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
_WRITTEN = ("resilienttrainingjobs", "traininghistories", "pods", "events")


class Cluster:
    def __init__(self, sandbox: Sandbox, simulator: subprocess.Popen[str]) -> None:
        self.sandbox, self._simulator = sandbox, simulator

    def ask(self, request: str) -> Any:
        assert self._simulator.stdout
        print(request, file=self._simulator.stdin, flush=True)
        if not (answer := self._simulator.stdout.readline()):
            raise SystemExit(f"The simulator ended during {request!r}.")
        return json.loads(answer)

    def submit(self, jobs: int, pods: int, ranks: int) -> None:
        trainer = {"name": "trainer", "image": "none", "command": ["torchrun", "train.py"]}
        template = {"spec": {"containers": [trainer | {"resources": {"limits": {"nvidia.com/gpu": ranks}}}]}}
        spec = {"replicas": pods, "runPolicy": {"backoffLimit": 99}, "template": template}
        kind = {"apiVersion": "rtj.dev/v1alpha1", "kind": "ResilientTrainingJob"}
        items = [kind | {"metadata": {"name": f"job{number}"}, "spec": spec} for number in range(jobs)]
        self.sandbox.kubectl("create", "-f-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def cpu_seconds(self) -> float:
        return gauges.cpu_seconds(self.sandbox, *gauges.OPERATOR)

    def peak_mebibytes(self) -> float:
        return gauges.peak_mebibytes(self.sandbox, *gauges.OPERATOR)

    def writes(self) -> float:
        """By the API server's own count."""
        lines = self.sandbox.kubectl("get", "--raw=/metrics").split("\n")
        counters = "\n".join(line for line in lines if line.startswith("apiserver_request_total"))
        samples = (sample for family in text_string_to_metric_families(counters) for sample in family.samples)
        return sum(s.value for s in samples if s.labels["verb"] in _WRITES and s.labels["resource"] in _WRITTEN)

    def drain_the_leader(self) -> None:
        """Return when the Service leads to the standby. The controller that would update the Service is frozen."""
        kubectl, leader = partial(self.sandbox.kubectl, f"--namespace={NAMESPACE}"), self.sandbox.faults.leader()
        addresses = "--output=jsonpath={range .items[*]}{.metadata.name} {.status.podIP} {end}"
        standby, address = kubectl("get", "pods", f"--field-selector=metadata.name!={leader}", addresses).split()
        [endpoints] = kubectl("get", "endpointslices", f"-l=kubernetes.io/service-name={RELEASE}", "-o=name").split()
        kubectl("delete", "pod", leader, "--wait=false")
        kubectl("wait", f"pod/{standby}", r"--for=jsonpath={.metadata.labels.rtj\.dev/role}=leader", "--timeout=5m")
        kubectl("patch", endpoints, "--type=merge", f"--patch={json.dumps({'endpoints': [{'addresses': [address]}]})}")


@contextlib.contextmanager
def simulated(nodes: int, ranks: int) -> Iterator[Cluster]:
    """A new sandbox each time: that is quicker than deleting thousands of pods."""
    with given_or_temporary(None, nodes=1) as sandbox:
        shutil.copytree(Path(__file__).parent, sandbox.shared / "benchmarks/scale")
        _start_pod(sandbox)
        sandbox.freeze_controllers()
        command = ["kubectl", "exec", "--stdin", "simulator", "--", "python", "-m", "benchmarks.scale.simulator"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([*command, str(nodes), str(ranks)], env=os.environ | sandbox.env(), **pipes) as simulator:
            try:
                cluster = Cluster(sandbox, simulator)
                cluster.ask("boot")
                yield cluster
            finally:
                simulator.kill()


def _start_pod(sandbox: Sandbox) -> None:
    sandbox.kubectl("create", "serviceaccount", "simulator")
    role = ("--clusterrole=cluster-admin", "--serviceaccount=default:simulator")
    sandbox.kubectl("create", "clusterrolebinding", "simulator", *role)
    container = {
        "name": "simulator",
        "image": WORKSPACE_IMAGE,
        "command": ["sleep", "infinity"],
        "workingDir": "/shared",
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    volume = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}
    spec = {"serviceAccountName": "simulator", "containers": [container], "volumes": [volume]}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "simulator"}, "spec": spec}
    sandbox.kubectl("create", "-f-", stdin=json.dumps(pod))
    sandbox.kubectl("wait", "--for=condition=Ready", "pod/simulator")
