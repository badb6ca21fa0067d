"""The settings of rtj and of each peer, tuned for steps of a fifth of a second."""

from typing import Any, NamedTuple

from benchmarks.recovery.run import Place, Run
from benchmarks.recovery.ways import (
    FIXED,
    FT_LAUNCHER,
    PODS,
    RESTARTING,
    STATIC_TORCHRUN,
    TORCHRUN,
    FtLauncher,
    RecreatePods,
    Rtj,
    Way,
    install,
)
from rtj.sandbox import Sandbox

NODES = 2 * PODS
_HANDOVER_SECONDS = 25  # of a notice of 30 s
CHART_VALUES = [f"handoverSeconds={_HANDOVER_SECONDS}"]
# Left to itself, malloc gives memory back by the luck of a process's heap, so each start would step at its own pace.
# And it gets huge pages, as on a node that has them always on: in a VM, small ones take a third of a first step.
MALLOC = f"glibc.malloc.trim_threshold={1 << 30}:glibc.malloc.mmap_threshold={32 << 20}:glibc.malloc.hugetlb=1"
_HANG_SECONDS = 1.0  # six steps
# Young's interval for a pause of 30 ms and a fault a minute, and gloo's timeout: a false alarm costs a launcher 10 s.
_LAUNCHERS = "2s 3"
_OURS = "auto 1800"  # the defaults of both
_STOP_SECONDS = 3  # for a rank that gets SIGTERM: enough for a save, and no long wait for one that hangs
_FT_FLAGS = (
    f"--ignore-missing-fault-tol-cfg --ft-rank-heartbeat-timeout=60 --workers-stop-timeout={_STOP_SECONDS}"
    " --rdzv-conf=last_call_timeout=10"
)
_LIGHTHOUSE = "--min_replicas=2 --join_timeout_ms=1000 --heartbeat_timeout_ms=1000"
_TELEMETRY = ("opentelemetry-sdk==1.39.*", "opentelemetry-exporter-otlp-proto-http==1.39.*")  # imported, and off


class Contender(NamedTuple):
    way: Way
    script: str = "train.py"
    arguments: str = _LAUNCHERS


class Torchft(Way):
    """A replica group in each pod, and the lighthouse in a pod of its own beside the first."""

    def victim(self, run: Run, turn: int) -> Place:
        pods = run.kubectl("get", "pods", "--output=jsonpath={.items[*].metadata.name}").split()
        places = [place for place in run.places() if place.pod in pods and place.rank]
        return places[turn % len(places)]

    def _prepare(self, sandbox: Sandbox) -> None:
        install(sandbox.shared / "torchft", "--no-deps", "torchft==0.2.0")
        install(sandbox.shared / "telemetry", *_TELEMETRY)

    def _objects(self, run: Run) -> list[dict[str, Any]]:
        pod = self._pod(run, 0)
        pod["metadata"]["name"] = pod["spec"]["hostname"] = "lighthouse"
        pod["spec"]["nodeName"], pod["spec"]["tolerations"] = "operator", [{"operator": "Exists"}]
        command = f"{_TORCHFT} /shared/torchft/bin/torchft_lighthouse {_LIGHTHOUSE}"
        pod["spec"]["containers"][0] |= {"command": command.split(), "resources": {}}
        return [*super()._objects(run), pod]

    def _pod(self, run: Run, index: int) -> dict[str, Any]:
        pod = super()._pod(run, index)
        pod["spec"]["dnsConfig"] = {"searches": [f"{run.name}.{run.name}.svc.cluster.local"]}  # it dials bare names
        return pod


class LingeringTorchft(Torchft):
    """A replica trains on through its notice while its replacement starts, as rtj's pods do."""

    def _pod(self, run: Run, index: int) -> dict[str, Any]:
        pod = super()._pod(run, index)
        pod["spec"]["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": _HANDOVER_SECONDS}}}
        return pod


_TORCHFT = "env PYTHONPATH=/shared/torchft:/shared/telemetry TORCHFT_LIGHTHOUSE=http://lighthouse:29510"
_REPLICA = f"{_TORCHFT} REPLICA={{index}} torchrun --standalone --max-restarts=99"
_TUNED = {
    "elasticPolicy": {"minReplicas": PODS - 1},
    "checkpoint": {"snapshots": {"overhead": 0.03}},  # room for one at every step
    "hangs": {"timeout": f"{_HANG_SECONDS}s"},
    "stragglers": {"reportInterval": "1s"},
}
_RESERVE = f"--nnodes={PODS}:{PODS + 1} --monitor-interval=0.1 --ft-restart-policy=min-healthy {RESTARTING}"
_QUICK = f"--shutdown-timeout={_STOP_SECONDS}"
_ALL = [
    Contender(Rtj("rtj", "torchrun", **_TUNED), arguments=_OURS),
    Contender(Rtj("rtj-defaults", "torchrun"), arguments=_OURS),
    Contender(Rtj("rtj-spare", "torchrun", spares=1, **_TUNED), arguments=_OURS),
    Contender(RecreatePods("recreate", f"{STATIC_TORCHRUN} --monitor-interval=0.1 {_QUICK}")),
    Contender(Way("torchrun", f"{TORCHRUN} {FIXED} {_QUICK} --rdzv-conf=keep_alive_interval=2")),
    Contender(FtLauncher("ft_launcher", f"{FT_LAUNCHER} {FIXED} {_FT_FLAGS}")),
    Contender(FtLauncher("inprocess", f"{FT_LAUNCHER} {_RESERVE} {_FT_FLAGS}", pods=PODS + 1), "wrapped.py"),
    Contender(Torchft("torchft", _REPLICA), "replica.py", f"never {_HANG_SECONDS}"),
    Contender(LingeringTorchft("torchft-prestop", _REPLICA), "replica.py", f"never {_HANG_SECONDS}"),
    Contender(Torchft("torchft-spare", _REPLICA, pods=PODS + 1), "replica.py", f"never {_HANG_SECONDS}"),
]
CONTENDERS = {contender.way.name: contender for contender in _ALL}
