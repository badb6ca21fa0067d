"""A ResilientTrainingJob on the sandbox, as a test sees it."""

import json

from rtj.sandbox import WORKSPACE_IMAGE
from tests.e2e.cluster import wait_for
from tests.jobs.steered import SteeredJob

IDLE = ("sh", "-c", "touch started-$RANK; until [ -e finish ]; do sleep 0.1; done")
_NODE_COLUMNS = r"NAME:.metadata.name,GPUS:.status.allocatable.nvidia\.com/gpu,TAINTS:.spec.taints[*].key"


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


class Job(SteeredJob):
    def __init__(self, cluster, name):
        self.cluster, self.name = cluster, name
        self._others = []
        (cluster.shared / name).mkdir()
        super().__init__(cluster.shared / name)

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

    def request_save(self, token):
        self.cluster.kubectl("annotate", "--overwrite", "rtj", self.name, f"rtj.dev/save-request={token}")

    @property
    def status(self):
        return self.cluster.get("rtj", self.name).get("status", {})

    @property
    def waiting(self):
        conditions = self.status.get("conditions", [])
        return next((each for each in conditions if (each["type"], each["status"]) == ("Waiting", "True")), None)

    def wait_for_reason(self, reason):
        """Return the message, once the job is waiting for that reason."""
        return wait_for(lambda: (now := self.waiting) and now["reason"] == reason and now["message"], 90, reason)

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

    def evict(self, node_rank):
        name = self.pod_name(node_rank)
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        self.cluster.kubectl("create", f"--raw=/api/v1/namespaces/default/pods/{name}/eviction", "-f-", stdin=eviction)

    def describe(self):
        """Return what explains a failure. Another test's pod or a node's taint may be what the job waited for."""
        selector = f"--selector=rtj.dev/job-name={self.name}"
        return "\n".join(
            self.cluster.kubectl(*command, check=False)
            for command in (
                ("get", "rtj", self.name, "--output=jsonpath={.status}"),
                ("get", "pods", "--output=wide"),
                ("get", "nodes", f"--output=custom-columns={_NODE_COLUMNS}"),
                ("get", "events", "--field-selector=reason=FailedScheduling", "--sort-by=.metadata.creationTimestamp"),
                ("logs", selector, "--all-containers", "--prefix", "--tail=30", "--request-timeout=5s"),
                ("logs", "--namespace=rtj-system", "--selector=app.kubernetes.io/name=rtj", "--prefix", "--tail=30"),
            )
        )
