"""The pure parts of the sandbox's faults and of its readiness check."""

from typing import Any

import pytest

from rtj.sandbox.faults import SPOT_TAINT, needs_eviction, preemption_patch
from rtj.sandbox.node import is_container_process
from rtj.sandbox.rpc import is_ready_since_boot

OWN_TAINT = {"key": "team", "effect": "NoSchedule"}


def node(*taints: dict[str, str], ready: str = "True") -> dict[str, Any]:
    return {
        "metadata": {"resourceVersion": "7"},
        "spec": {"taints": list(taints)},
        "status": {"nodeInfo": {"bootID": "this boot"}, "conditions": [{"type": "Ready", "status": ready}]},
    }


def test_a_second_notice_adds_no_second_taint() -> None:
    assert preemption_patch(node(SPOT_TAINT, OWN_TAINT), preempted=True) == {
        "metadata": {"resourceVersion": "7"},
        "spec": {"taints": [OWN_TAINT, SPOT_TAINT], "unschedulable": True},
    }


def test_healing_keeps_other_peoples_taints() -> None:
    preempted = node(SPOT_TAINT, OWN_TAINT, {"key": "node.kubernetes.io/unschedulable"})

    assert preemption_patch(preempted, preempted=False)["spec"] == {"taints": [OWN_TAINT], "unschedulable": False}


def test_a_drain_skips_daemons_and_pods_that_are_ending() -> None:
    assert needs_eviction({"ownerReferences": [{"kind": "ResilientTrainingJob"}]})
    assert not needs_eviction({"ownerReferences": [{"kind": "DaemonSet"}]})
    assert not needs_eviction({"deletionTimestamp": "2030-01-01T00:00:00Z"})


def test_a_node_counts_as_ready_only_in_its_current_boot() -> None:
    assert is_ready_since_boot("this boot", node(OWN_TAINT))
    assert not is_ready_since_boot("next boot", node())
    assert not is_ready_since_boot("this boot", node(ready="Unknown"))
    assert not is_ready_since_boot("this boot", node({"key": "node.kubernetes.io/not-ready"}))
    assert not is_ready_since_boot("this boot", None)


@pytest.mark.parametrize(
    ("name", "pids", "slowed"), [("python", "90\t7", True), ("kubelet", "20", False), ("pause", "80\t1", False)]
)
def test_only_the_work_in_containers_is_slowed(name: str, pids: str, slowed: bool) -> None:
    assert is_container_process(f"Name:\t{name}\nNSpid:\t{pids}\n") == slowed
