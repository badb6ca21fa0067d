"""A ResilientTrainingJob on the sandbox, as a test sees it."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for

KILL = "os.kill(os.getpid(), signal.SIGKILL)"
IDLE = ("sh", "-c", "touch started-$RANK; until [ -e finish ]; do sleep 0.1; done")
STORAGE_ALONE = {"enabled": False}  # as `snapshots`, for tests of what a fault does to checkpoints
_SCRIPTS = Path(__file__).parents[1] / "jobs/scripts"


def manifest(name, command=("python", "trainer.py"), pod=(), container=(), snapshots=(), **spec):
    trainer = {
        "name": "trainer",
        "image": WORKSPACE_IMAGE,
        "command": list(command),
        "workingDir": f"/shared/{name}",
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
        **dict(container),
    }
    volumes = [{"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}]
    return {
        "apiVersion": "rtj.dev/v1alpha1",
        "kind": "ResilientTrainingJob",
        "metadata": {"name": name},
        "spec": {
            "replicas": 3,
            "checkpoint": {"path": f"/shared/{name}/checkpoints", "interval": "1h", "snapshots": dict(snapshots)},
            "template": {"spec": {"containers": [trainer], "volumes": volumes, **dict(pod)}},
            **spec,
        },
    }


class Job:
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self._others = []
        self.folder = cluster.shared / name
        self.folder.mkdir()
        for script in _SCRIPTS.glob("*.py"):
            shutil.copyfile(script, self.folder / script.name)

    def apply(self, *arguments, **options):
        self.cluster.apply(manifest(self.name, *arguments, **options))
        return self

    def patch(self, **spec):
        self.cluster.kubectl("patch", "rtj", self.name, "--type=merge", f"--patch={json.dumps({'spec': spec})}")

    def another(self, suffix):
        self._others.append(Job(self.cluster, f"{self.name}-{suffix}"))
        return self._others[-1]

    def delete(self):
        for other in self._others:
            other.delete()
        self.cluster.kubectl("delete", "rtj", self.name, "--ignore-not-found")
        self.cluster.kubectl(
            "delete", "pods", f"--selector=rtj.dev/job-name={self.name}", "--grace-period=1", "--wait=false"
        )

    # What Kubernetes says.

    @property
    def status(self):
        return self.cluster.get("rtj", self.name).get("status", {})

    def wait_for_status(self, condition, what, timeout=120):
        def met():
            status = self.status
            if condition(status):
                return status
            assert status.get("phase") not in ("Succeeded", "Failed"), f"the job ended before {what}"
            return None

        return wait_for(met, timeout, what)

    def wait_for_phase(self, phase, timeout=120):
        return self.wait_for_status(lambda status: status.get("phase") == phase, f"phase {phase}", timeout)

    @property
    def waiting(self):
        conditions = self.status.get("conditions", [])
        return next((each for each in conditions if (each["type"], each["status"]) == ("Waiting", "True")), None)

    def wait_for_reason(self, reason):
        """Return the message, once the job is waiting for that reason."""
        return wait_for(lambda: (now := self.waiting) and now["reason"] == reason and now["message"], 90, reason)

    def wait_for_recovery(self, incidents=1, timeout=120):
        """Return the newest incident, once there are that many and training has gone on."""

        def recovered(status):
            return len(status.get("incidents", [])) >= incidents and "downtimeSeconds" in status["incidents"][-1]

        status = self.wait_for_status(recovered, f"recovery from incident {incidents}", timeout)
        assert len(status["incidents"]) == incidents
        return status["incidents"][-1]

    @contextmanager
    def recovering(self):
        """Yield a dict that afterwards holds the one incident that the block caused, once training has gone on."""
        incident, before = {}, len(self.status["incidents"])
        yield incident
        incident.update(self.wait_for_recovery(before + 1))

    def all_pods(self):
        return self.cluster.get("pods", labelSelector=f"rtj.dev/job-name={self.name}")["items"]

    def pods(self):
        """Return the pods that are not being deleted, by node rank."""
        staying = [pod for pod in self.all_pods() if "deletionTimestamp" not in pod["metadata"]]
        return {int(pod["metadata"]["labels"]["rtj.dev/node-rank"]): pod for pod in staying}

    def pod_name(self, node_rank):
        return self.pods()[node_rank]["metadata"]["name"]

    def pod_uids(self):
        return {node_rank: pod["metadata"]["uid"] for node_rank, pod in self.pods().items()}

    def node(self, node_rank):
        return self.pods()[node_rank]["spec"]["nodeName"]

    def nodes(self):
        return {pod["spec"].get("nodeName") for pod in self.pods().values()}

    def events(self, reason=None):
        events = self.cluster.get("events", fieldSelector=f"involvedObject.name={self.name}")["items"]
        return [event for event in events if reason in (None, event["reason"])]

    def wait_for_event(self, reason):
        return wait_for(lambda: self.events(reason), 90, f"event {reason}")[-1]

    def evict(self, node_rank):
        name = self.pod_name(node_rank)
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        self.cluster.kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "-f-", stdin=eviction)

    def describe(self):
        selector = f"--selector=rtj.dev/job-name={self.name}"
        return "\n".join(
            self.cluster.kubectl(*command, check=False)
            for command in (
                ("get", "rtj", self.name, "--output=jsonpath={.status}"),
                ("get", "pods", selector, "--output=wide"),
                ("logs", selector, "--all-containers", "--prefix", "--tail=30", "--request-timeout=5s"),
                ("logs", "--namespace=rtj-system", "--selector=app.kubernetes.io/name=rtj", "--prefix", "--tail=30"),
            )
        )

    # What the script says, and what it is told.

    def log(self, event, **wanted):
        path = self.folder / "log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        entries = [json.loads(line) for line in lines]
        return [entry for entry in entries if entry["event"] == event and wanted.items() <= entry.items()]

    def wait_for_steps(self, attempt=1, count=3, timeout=120):
        wait_for(
            lambda: len(self.log("step", rank=0, attempt=attempt)) >= count, timeout, f"steps in attempt {attempt}"
        )
        return self

    def wait_for_more_steps(self, attempt=1, count=3):
        return self.wait_for_steps(attempt, len(self.log("step", rank=0, attempt=attempt)) + count)

    def tell(self, rank, code):
        """Have that rank run `code`, and return when it has begun to."""
        draft, instruction = self.folder / "draft", self.folder / f"do-{rank}"
        draft.write_text(code)
        draft.rename(instruction)
        wait_for(lambda: not instruction.exists(), 60, f"rank {rank} to take its instruction")

    def save(self):
        """Ask for a checkpoint as a user would, and return its step."""
        before = self.status.get("checkpointStep")
        self.cluster.kubectl("annotate", "--overwrite", "rtj", self.name, f"rtj.dev/save-request=after-{before}")
        return self.wait_for_status(lambda status: status.get("checkpointStep") != before, "a save")["checkpointStep"]

    def finish(self):
        (self.folder / "finish").touch()
        return self.wait_for_phase("Succeeded")

    def assert_no_step_lost(self):
        steps = [entry["step"] for entry in self.log("step", rank=0)]
        assert steps == list(range(1, len(steps) + 1))
        assert {incident["stepsLost"] for incident in self.status.get("incidents", [])} <= {0}
