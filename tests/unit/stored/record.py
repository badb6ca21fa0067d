"""Writes a release's fixtures. Run it once, when the release is made, and never change what it wrote:

    PYTHONPATH=. python tests/unit/stored/record.py tests/unit/stored/RELEASE

The specs, statuses, pods and reports come from the code on the path. What an API server and a kubelet add is acted out.
"""

import json
import sys
from pathlib import Path

from rtj.api import names
from rtj.api.defaults import with_defaults
from rtj.api.history import KIND, History
from rtj.api.model import format_time
from rtj.cluster.jobs import Job
from rtj.manifests.pod import build_pod
from rtj.manifests.sidecar import SidecarConfig
from rtj.policy import history
from tests.unit.policy.timed import TimedSimulation
from trainer_sidecar.protocol.profiling import Trace, TraceState
from trainer_sidecar.protocol.wire import encode

UID = "6f1c0f52-3b0e-4d5e-9a57-0c2f8f6f1b11"
CREATED = 1_790_000_000.0
SIDECAR = SidecarConfig("registry.example.com/rtj:0.1.0", "wss://rtj.rtj-system.svc/link", "a certificate")
DEFAULTS = {
    "runPolicy": {"backoffLimit": 6},
    "template": {"spec": {"containers": [{"name": "trainer", "env": [{"name": "NCCL_DEBUG", "value": "WARN"}]}]}},
}
TRAINER = {
    "name": "trainer",
    "image": "registry.example.com/gpt:1",
    "command": ["python", "train.py"],
    "resources": {"limits": {"nvidia.com/gpu": 1, "memory": "16Gi"}},
    "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
}
SPEC = {
    "replicas": 3,
    "elasticPolicy": {"minReplicas": 2},
    "spares": 1,
    "nprocPerNode": 1,
    "launcher": {"kind": "Torch", "warmStart": False},
    "checkpoint": {"path": "/shared/gpt", "interval": "10m", "keep": 5, "snapshots": {"memoryLimit": "8Gi"}},
    "preemption": {"signal": "SIGUSR1"},
    "hangs": {"timeout": "1m"},
    "stragglers": {"action": "Replace", "relativeThreshold": 0.75},
    "preflight": {"command": ["nvidia-smi"], "timeout": "90s"},
    "profiling": {"workers": ["rank-0"], "steps": {"start": 20, "stop": 25}, "options": {"trace": "cuda"}},
    "runPolicy": {"rules": [{"action": "Fail", "exitCodes": [42]}], "schedulingPolicy": {"queue": "research"}},
    "template": {
        "metadata": {"labels": {"team": "nlp"}},
        "spec": {
            "containers": [TRAINER],
            "volumes": [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}],
        },
    },
}


class Recorded(TimedSimulation):
    def __init__(self):
        super().__init__(**with_defaults(SPEC, DEFAULTS))
        self.now, self.uid, self.status.defaults = CREATED, UID, DEFAULTS
        self.passes = []

    def reconcile_once(self):
        has_changed = super().reconcile_once()
        self.passes.append((self.status, self.assessment, self.now))
        return has_changed

    def resume_training(self):
        self.warm_up()
        self.wait(5)
        self.warm_up()
        self.obey_stop()
        self.step(5)
        self.save()
        self.rounds(4)

    def run_through_faults(self):
        self.reconcile()
        self.resume_training()
        self.report_run(
            self.pod(0), traces=(Trace(0, 20, 25, "/shared/gpt/profiles/0.json", TraceState.WRITTEN, 20, 24),)
        )
        self.exit(self.pod(1), 1, "Traceback (most recent call last):\nValueError: the loss is nan")
        self.resume_training()
        self.deadlock(120, culprit=2)
        self.resume_training()
        self.taint(self.pod(0))
        self.reconcile()
        self.resume_training()
        self.power_off(self.pod(2))
        self.wait(30)
        self.resume_training()
        self.slow[self.pod(1).node] = 2
        self.rounds(3)
        self.resume_training()
        for pod in [pod for pod in self.pods.values() if pod.deleting]:
            self.remove(pod)
        self.resume_training()

    def stored(self):
        metadata = _metadata("job", UID, CREATED) | {"generation": 1}
        job = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata}
        job |= {"spec": SPEC, "status": self.status.to_json()}
        return {
            "time": self.now,
            "job": job,
            "pods": [self._stored_pod(Job.from_json(job), pod) for pod in self.pods.values()],
            "reports": {uid: json.loads(encode(self.links[uid].report)) for uid in self.pods},
        }

    def _stored_pod(self, job, pod):
        body = build_pod(job, SIDECAR, pod.name, pod.node_rank, pod.first_attempt, pod.avoided_nodes)
        body["metadata"] |= _metadata(pod.name, pod.uid, pod.created_at)
        body["spec"]["nodeName"] = pod.node
        state = (
            {"terminated": {"exitCode": 0}} if pod.termination else {"running": {"startedAt": _second(pod.started_at)}}
        )
        status = {"phase": "Succeeded" if pod.termination else "Running", "podIP": pod.ip}
        return body | {"status": status | {"containerStatuses": [{"name": "trainer", "state": state}]}}

    def stored_history(self):
        whole, last = History(), (None, None)
        for status, assessment, now in self.passes:
            if status.attempt and status.update_time != last[0]:
                whole = history.extend(whole, history.from_status(status, now))
            if assessment and assessment is not last[1]:
                whole = history.extend(whole, history.from_assessment(assessment, now))
            last = status.update_time, assessment
        owner = {"apiVersion": names.API_VERSION, "kind": names.KIND, "name": "job", "uid": UID}
        metadata = _metadata("job", "history-uid", CREATED) | {"ownerReferences": [owner]}
        return {"apiVersion": names.API_VERSION, "kind": KIND, "metadata": metadata, "history": whole.to_json()}


def _second(time):
    return f"{format_time(time)[:19]}Z"


def _metadata(name, uid, created):
    return {"name": name, "namespace": "ns", "uid": uid, "resourceVersion": "7", "creationTimestamp": _second(created)}


def main(folder):
    def write(name, value):
        with (folder / f"{name}.json").open("x") as file:
            file.write(json.dumps(value, indent=1, sort_keys=True) + "\n")  # an API server sorts the keys

    folder.mkdir()
    sim = Recorded()
    sim.run_through_faults()
    write("running", sim.stored())
    sim.finish()
    for pod in list(sim.pods.values()):
        sim.end(pod, 0, "Completed")
    sim.reconcile()
    write("finished", sim.stored())
    write("history", sim.stored_history())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
