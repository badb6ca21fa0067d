"""The ways to keep three pods training: their manifests, and where each shows that it has noticed a fault."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.recovery.marks import PODS
from benchmarks.recovery.run import Place, Run
from rtj.sandbox import WORKSPACE_IMAGE, Sandbox
from rtj.sandbox.layout import INNER_SHARED

# NVRx gets a folder of its own, so that only ft_launcher's pods pay for importing it.
_NVRX = ("nvidia-resiliency-ext==0.4.1", "nvidia-ml-py", "defusedxml", "psutil")


class Sign(NamedTuple):
    time: float
    text: str
    rank: int | None = None


class Way:
    """Plain pods behind a headless Service, which restart their ranks by themselves."""

    def __init__(self, name: str, launcher: str, pods: int = PODS) -> None:
        self.name = name
        self._pods = pods
        self._launcher = launcher

    @contextlib.contextmanager
    def running(self, sandbox: Sandbox, script: str, **env: str) -> Iterator[Run]:
        self._prepare(sandbox)
        run = Run(sandbox, self.name, script, **env)
        sandbox.kubectl("create", "namespace", run.name)
        try:
            run.kubectl("wait", "--for=create", "serviceaccount/default")
            _apply(run, *self._objects(run))
            run.created = time.time()
            yield run
        finally:
            run.kubectl("delete", "rtj", "--all")
            run.kubectl("delete", "pods", "--all", "--grace-period=1")
            sandbox.kubectl("delete", "namespace", run.name, "--wait=false")

    def after_kill(self, run: Run) -> None:
        pass

    def victim(self, run: Run, turn: int) -> Place:
        """Choose each rank in turn, except the pod with the rendezvous, whose loss no launcher survives."""
        places = [place for place in map(run.place, range(PODS)) if place.pod != f"{run.name}-0"]
        return places[turn % len(places)]

    def replace_pod(self, run: Run, index: int) -> None:
        """What a Job's controller does as soon as a pod is evicted."""
        _apply(run, self._pod(run, index))

    def recreate(self, run: Run, *flags: str) -> None:
        run.kubectl("delete", "pods", "--all", *flags)
        _apply(run, *self._objects(run))

    def first_sign(self, run: Run, kind: str, victim: Place, since: float) -> Sign | None:
        """Return the first sign that the launcher has noticed a fault: a new rank, or a log line that is not
        `Training`'s.
        """
        signs = [Sign(moment, "a rank started") for moment in run.times("started", since)]
        for pod in run.kubectl("get", "pods", "--output=jsonpath={.items[*].metadata.name}").split():
            if kind != "NodeLost" or pod != victim.pod:
                lines = (line.partition(" ") for line in run.kubectl("logs", "--timestamps", pod).split("\n")[:-1])
                signs += [Sign(_seconds(moment), text) for moment, _, text in lines if moment[:4].isdigit()]
        return min((sign for sign in signs if sign.time > since and not sign.text.startswith("rtj: ")), default=None)

    def own_account(self, run: Run) -> str:
        return "It keeps no account of its time."

    def _prepare(self, sandbox: Sandbox) -> None:
        pass

    def _objects(self, run: Run) -> list[dict[str, Any]]:
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"run": run.name}}
        service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": run.name}, "spec": spec}
        return [service, *(self._pod(run, index) for index in range(self._pods))]

    def _pod(self, run: Run, index: int) -> dict[str, Any]:
        name = f"{run.name}-{index}"
        launcher = self._launcher.format(index=index, pods=self._pods, leader=f"{run.name}-0.{run.name}")
        spec = {**_pod_spec(run, launcher), "hostname": name, "subdomain": run.name}
        metadata = {"name": name, "labels": {"run": run.name}}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


class Rtj(Way):
    def __init__(self, name: str, launcher: str, **spec: object) -> None:
        super().__init__(name, launcher)
        self._spec = spec

    def victim(self, run: Run, turn: int) -> Place:
        return run.place((turn + 1) % PODS)

    def replace_pod(self, run: Run, index: int) -> None:
        pass

    def first_sign(self, run: Run, kind: str, victim: Place, since: float) -> Sign | None:
        incidents = json.loads(run.kubectl("get", "rtj", run.name, "--output=json"))["status"].get("incidents", [])
        signs = (
            Sign(_seconds(each["time"]), each["message"], each.get("rank"))
            for each in incidents
            if each["kind"] == kind
        )
        return next((sign for sign in signs if sign.time > since), None)

    def own_account(self, run: Run) -> str:
        status = json.loads(run.kubectl("get", "rtj", run.name, "--output=json"))["status"]
        seconds, wall = status["seconds"], _seconds(status["updateTime"]) - run.created
        pace = status.get("snapshotSteps")
        return (
            f"Its own account: {seconds}, {sum(seconds.values()):.1f} of {wall:.1f} s; a snapshot every {pace} step(s)"
        )

    def _objects(self, run: Run) -> list[dict[str, Any]]:
        template = {"spec": _pod_spec(run, self._launcher)}
        job = {
            "apiVersion": "rtj.dev/v1alpha1",
            "kind": "ResilientTrainingJob",
            "metadata": {"name": run.name},
            "spec": {"replicas": PODS, "runPolicy": {"backoffLimit": 99}, "template": template, **self._spec},
        }
        return [job]


class RecreatePods(Way):
    """What JobSet does by default: when one pod fails, delete them all and make them again."""

    def after_kill(self, run: Run) -> None:
        phases = '--output=jsonpath={.status.phase}{"\\n"}'
        watch = ["kubectl", "get", "pods", f"--namespace={run.name}", "--watch", phases]
        with subprocess.Popen(watch, env=os.environ | run.sandbox.env(), stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            next(line for line in process.stdout if line.strip() == "Failed")
            process.terminate()
        self.recreate(run)

    def replace_pod(self, run: Run, index: int) -> None:
        self.after_kill(run)


class FtLauncher(Way):
    def _prepare(self, sandbox: Sandbox) -> None:
        install(sandbox.shared / "nvrx", "--no-deps", *_NVRX)


def install(folder: Path, *arguments: str) -> None:
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", f"--target={folder}", *arguments], check=True)


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _apply(run: Run, *objects: dict[str, Any]) -> None:
    run.kubectl("apply", "--filename=-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))


def _pod_spec(run: Run, launcher: str) -> dict[str, Any]:
    place = [
        {"name": name, "valueFrom": {"fieldRef": {"fieldPath": field}}}
        for name, field in (("POD", "metadata.name"), ("NODE", "spec.nodeName"))
    ]
    trainer = {
        "name": "trainer",
        "image": WORKSPACE_IMAGE,
        "command": [*launcher.split(), *run.script.split()],
        "workingDir": f"/shared/{run.name}",
        "env": [*({"name": name, "value": value} for name, value in run.env.items()), *place],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    # The claim for this folder is in another namespace.
    volume = {"name": "shared", "hostPath": {"path": str(INNER_SHARED)}}
    return {"restartPolicy": "Never", "containers": [trainer], "volumes": [volume]}


RESTARTING = "--max-restarts=99 --rdzv-backend=c10d --rdzv-endpoint={leader}:29400"
FIXED = f"--nnodes={PODS} --monitor-interval=0.1 {RESTARTING}"
_ELASTIC = f"--nnodes={PODS - 1}:{PODS} {RESTARTING}"
# With its default, shared store, torchrun's ranks dial the addresses that the attempt before left there.
TORCHRUN = "env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun"
FT_LAUNCHER = "env PYTHONPATH=/shared/nvrx /shared/nvrx/bin/ft_launcher"
STATIC_TORCHRUN = "torchrun --nnodes={pods} --node-rank={index} --master-addr={leader} --master-port=29500"

RTJ = Rtj("rtj", "torchrun")
WITH_A_SPARE = Rtj("rtj-spare", "torchrun", spares=1)
ELASTIC = Rtj("rtj-elastic", "torchrun", elasticPolicy={"minReplicas": PODS - 1})
RECREATE = RecreatePods("recreate", STATIC_TORCHRUN)
KILL_WAYS = [
    RTJ,
    RECREATE,
    Way("torchrun", f"{TORCHRUN} {FIXED}"),
    FtLauncher("ft_launcher", f"{FT_LAUNCHER} {FIXED} --ignore-missing-fault-tol-cfg --ft-rank-heartbeat-timeout=60"),
]
WAYS_AT_DEFAULTS = [
    RTJ,
    Way("torchrun", f"{TORCHRUN} {_ELASTIC}"),
    # It refuses to start without one fault-tolerance setting, so it gets one at its default value.
    FtLauncher("ft_launcher", f"{FT_LAUNCHER} {_ELASTIC} --ft-rank-heartbeat-timeout=2700"),
]
