"""The ways to restart three pods, as manifests."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from rtj.sandbox import WORKSPACE_IMAGE, Sandbox

PODS = 3
# NVRx gets a folder of its own, so that only ft_launcher's pods pay for importing it.
_NVRX = ("nvidia-resiliency-ext==0.4.1", "nvidia-ml-py", "defusedxml", "psutil")
_ELASTIC = (
    f"--nnodes={PODS} --max-restarts=99 --monitor-interval=0.1 --rdzv-backend=c10d --rdzv-endpoint={{leader}}:29400"
)


class Way:
    """Plain pods behind a headless Service, which restart their ranks by themselves."""

    def __init__(self, name: str, launcher: str) -> None:
        self.name = name
        self._launcher = launcher

    def prepare(self, sandbox: Sandbox) -> None:
        pass

    def start(self, sandbox: Sandbox, run: str, start_seconds: float) -> None:
        sandbox.kubectl("apply", "--filename=-", stdin=json.dumps(self._objects(run, start_seconds)))

    def after_kill(self, sandbox: Sandbox, run: str, start_seconds: float) -> None:
        pass

    def stop(self, sandbox: Sandbox, run: str) -> None:
        sandbox.kubectl("delete", "rtj,services", f"--selector=run={run}")
        sandbox.kubectl("delete", "pods", f"--selector=run={run}", "--grace-period=1")

    def _objects(self, run: str, start_seconds: float) -> dict[str, Any]:
        labels = {"run": run}
        service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": labels}
        items = [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": run, "labels": labels}, "spec": service}]
        for index in range(PODS):
            launcher = self._launcher.format(index=index, leader=f"{run}-0.{run}")
            spec = {**_pod_spec(run, launcher, start_seconds), "hostname": f"{run}-{index}", "subdomain": run}
            metadata = {"name": f"{run}-{index}", "labels": labels}
            items.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        return {"apiVersion": "v1", "kind": "List", "items": items}


class Rtj(Way):
    def _objects(self, run: str, start_seconds: float) -> dict[str, Any]:
        labels = {"run": run}
        template = {"metadata": {"labels": labels}, "spec": _pod_spec(run, self._launcher, start_seconds)}
        return {
            "apiVersion": "rtj.dev/v1alpha1",
            "kind": "ResilientTrainingJob",
            "metadata": {"name": run, "labels": labels},
            "spec": {"replicas": PODS, "runPolicy": {"backoffLimit": 99}, "template": template},
        }


class RecreatePods(Way):
    """What JobSet does by default: when one pod fails, delete them all and make them again."""

    def after_kill(self, sandbox: Sandbox, run: str, start_seconds: float) -> None:
        watch = [
            "kubectl",
            "get",
            "pods",
            f"--selector=run={run}",
            "--watch",
            '--output=jsonpath={.status.phase}{"\\n"}',
        ]
        with subprocess.Popen(watch, env=os.environ | sandbox.env(), stdout=subprocess.PIPE, text=True) as process:
            assert process.stdout
            next(line for line in process.stdout if line.strip() == "Failed")
            process.terminate()
        sandbox.kubectl("delete", "pods", f"--selector=run={run}")
        self.start(sandbox, run, start_seconds)


class FtLauncher(Way):
    def prepare(self, sandbox: Sandbox) -> None:
        target: Path = sandbox.shared / "nvrx"
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={target}", *_NVRX]
        if not target.exists():
            subprocess.run(install, check=True)


def _pod_spec(run: str, launcher: str, start_seconds: float) -> dict[str, Any]:
    trainer = {
        "name": "trainer",
        "image": WORKSPACE_IMAGE,
        "command": [*launcher.split(), "train.py", str(start_seconds)],
        "workingDir": f"/shared/{run}",
        "env": [{"name": "OMP_NUM_THREADS", "value": "1"}],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
        "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
    }
    volume = {"name": "shared", "persistentVolumeClaim": {"claimName": "shared"}}
    return {"restartPolicy": "Never", "containers": [trainer], "volumes": [volume]}


WAYS = [
    Rtj("rtj", "torchrun"),
    RecreatePods(
        "recreate", f"torchrun --nnodes={PODS} --node-rank={{index}} --master-addr={{leader}} --master-port=29500"
    ),
    # With its default, shared store, torchrun's ranks dial the addresses that the attempt before left there.
    Way("torchrun", f"env TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 torchrun {_ELASTIC}"),
    FtLauncher(
        "ft_launcher",
        f"env PYTHONPATH=/shared/nvrx /shared/nvrx/bin/ft_launcher {_ELASTIC} "
        "--ignore-missing-fault-tol-cfg --ft-rank-heartbeat-timeout=60",
    ),
]
