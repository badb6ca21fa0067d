"""Kills a rank just as the operator's leader fails, and times the next step."""

import signal

from benchmarks.recovery.outages import TRAINING_SCRIPT
from benchmarks.recovery.ways import PODS, RTJ
from rtj.sandbox import Sandbox
from rtj.sandbox.chart import NAMESPACE, RELEASE

_SIGNALS = {
    "It is well": None,
    "It is told to end, as by a drain": signal.SIGTERM,
    "It crashes": signal.SIGKILL,
    "It falls silent, as with its node": signal.SIGSTOP,
}


def measure(sandbox: Sandbox, tries: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = {}
    with RTJ.running(sandbox, TRAINING_SCRIPT) as run:
        run.wait_for("settled", PODS, since=0)
        for turn in range(tries):
            for name, number in _SIGNALS.items():
                leader = sandbox.faults.leader()
                if number:
                    sandbox.faults.kill_operator(leader, number)
                killed = run.instruct("kill", turn % PODS)
                results.setdefault(name, []).append(run.wait_for("stepped", PODS, since=killed) - killed)
                run.wait_for("settled", PODS, since=killed)
                if number:
                    _replace(sandbox, leader)
    return results


def _replace(sandbox: Sandbox, pod: str) -> None:
    """Replace the operator's pod, since the kubelet would wait longer before each restart of its container."""
    sandbox.kubectl("delete", "pod", pod, f"--namespace={NAMESPACE}", "--grace-period=1")
    sandbox.kubectl("rollout", "status", f"deployment/{RELEASE}", f"--namespace={NAMESPACE}")
    sandbox.kubectl("wait", "--for=condition=Ready", "pods", "--all", f"--namespace={NAMESPACE}")
