"""Nodes and pods as their projects mark them, and what the tables make of that."""

import json
import re
from pathlib import Path

import pytest

from rtj.cluster.error_patterns import ErrorPatternTable
from rtj.cluster.signals import NodeSignal, SignalKind, SignalTable, signal_of_event, signals_of_node, signals_of_pod
from rtj.cluster.tables import TableError

SIGNALS = SignalTable()
HEALTH = "sagemaker.amazonaws.com/node-health-status"
BAD_IF_TRUE = """KernelDeadlock ReadonlyFilesystem CperHardwareErrorFatal GpuMemWatch GpuNvlinkWatch GpuPcieWatch
    GpuThermalWatch GpuPowerWatch GpuSmWatch GpuDriverWatch GpuInforomWatch SysLogsXIDError SysLogsSXIDError
    SysLogsGPUFallenOff XidCriticalError GPUMissing XIDErrors NVLinkStatusInactive IBLinkFlapping"""
BAD_IF_FALSE = "AcceleratedHardwareReady KernelReady NetworkingReady StorageReady ContainerRuntimeReady"


def meanings(node, signals=SIGNALS):
    return [each.meaning for each in signals.classify(signals_of_node({"metadata": {}, **node}))]


def condition(kind, status, reason="", message=""):
    return {"status": {"conditions": [{"type": kind, "status": status, "reason": reason, "message": message}]}}


def taint(key, effect="NoSchedule"):
    return {"spec": {"taints": [{"key": key, "effect": effect}]}}


def label(key, value):
    return {"metadata": {"labels": {key: value}}}


def gpus(allocatable, capacity):
    other = {"cpu": "8", "memory": "1Gi"}
    return {
        "status": {"allocatable": {"nvidia.com/gpu": allocatable}, "capacity": {"nvidia.com/gpu": capacity, **other}}
    }


def test_health_conditions_have_their_own_polarity():
    for names, bad in ((BAD_IF_TRUE, "True"), (BAD_IF_FALSE, "False")):
        for name in names.split():
            for status in ("True", "False", "Unknown"):
                assert meanings(condition(name, status)) == ["Unhealthy"] * (status == bad), (name, status)


@pytest.mark.parametrize(
    ("node", "meaning"),
    [
        (taint("aws-node-termination-handler/rebalance-recommendation"), "Advice"),
        (taint("DeletionCandidateOfClusterAutoscaler", "PreferNoSchedule"), None),
        (taint("node.kubernetes.io/out-of-service", "NoExecute"), "Down"),
        (taint("nvidia.com/gpu"), None),
        ({"spec": {"unschedulable": True}}, "Advice"),
        ({"spec": {**taint("node.kubernetes.io/unschedulable")["spec"], "unschedulable": True}}, "Advice"),
        (label("cloud.google.com/active-node-maintenance", "ONGOING"), "Deadline"),
        (label("cloud.google.com/scheduled-maintenance-time", "1800000000"), "Advice"),
        (label(HEALTH, "Schedulable"), None),
        (label(HEALTH, "Unschedulable"), "Unhealthy"),
        (label(HEALTH, "UnschedulablePendingReboot"), "Unhealthy"),
        (label(HEALTH, "UnschedulablePendingReplacement"), "Unhealthy"),
        (condition("VMEventScheduled", "True", "VMEventScheduled", "Preempt Scheduled: Mon, 1 Jan"), "Deadline"),
        (condition("VMEventScheduled", "True", "VMEventScheduled", "Reboot Scheduled"), "Deadline"),
        (condition("VMEventScheduled", "True", "VMEventScheduled", "Freeze Scheduled"), "Pause"),
        (condition("VMEventScheduled", "True", "VMEventScheduled", "Freeze Started; Redeploy Scheduled"), "Deadline"),
        (condition("VMEventScheduled", "False", "NoVMEventScheduled", "Preempt"), None),
        (condition("Ready", "True"), None),
        (condition("Ready", "False", "KubeletNotReady", "node is shutting down"), "Deadline"),
        (condition("Ready", "Unknown", "NodeStatusUnknown"), "Down"),
        (condition("AcceleratedHardwareReady", "False", "NvidiaXID79Error"), "Unhealthy"),
        (condition("AcceleratedHardwareReady", "False", "NvidiaXID109Error"), "Unhealthy"),
        (condition("AcceleratedHardwareReady", "False", "NvidiaXID13Error"), None),
        (condition("XIDErrors", "True", message="NVRM: Xid (PCI:0001:00:00): 109, pid=7"), None),
        (condition("XIDErrors", "True", message="found XIDs 31, 48"), "Unhealthy"),
        (gpus("8", "8"), None),
        (gpus("7", "8"), "Unhealthy"),
        (gpus("0", "0"), "Advice"),
        (gpus("0", "8"), "Advice"),
        (condition("AcceleratedHardwareReady", "False", "DCGMError"), "Advice"),
        (condition("NetworkingReady", "False", "IPAMDNotReady"), "Advice"),
        (condition("NetworkingReady", "False", "InterfaceNotUp"), "Unhealthy"),
        (condition("ContainerRuntimeReady", "False", "PodStuckTerminating"), "Advice"),
        (condition("XidCriticalError", "True", '{"63":true}'), None),
        (condition("XidCriticalError", "True", '{"63":true,"79":true}'), "Unhealthy"),
    ],
)
def test_a_deadline_differs_from_advice_and_from_a_false_alarm(node, meaning):
    assert meanings(node) == ([meaning] if meaning else [])


def test_signals_on_pods_in_events_and_from_clouds():
    def read(*signals):
        return [each.meaning for each in SIGNALS.classify(signals)]

    for name in ("DisruptionTarget", "TerminationTarget"):
        assert read(*signals_of_pod(condition(name, "True")["status"])) == ["Deadline"]
        assert read(*signals_of_pod(condition(name, "False")["status"])) == []
    assert read(*signals_of_pod({"reason": "Terminated"}), *signals_of_pod({"reason": "OutOfcpu"})) == ["Deadline"]
    events = ("SpotInterrupted", "PreemptScheduled", "FreezeScheduled", "NodeReady")
    assert read(*(signal_of_event({"reason": reason}) for reason in events)) == ["Advice"] * 2
    maintenance = (f"{what}_ON_HOST_MAINTENANCE" for what in ("TERMINATE", "MIGRATE"))
    assert read(*(NodeSignal(SignalKind.CLOUD, "gcp/maintenance-event", value) for value in maintenance)) == [
        "Deadline",
        "Pause",
    ]


def test_the_charts_rows_add_change_and_switch_off():
    own = {"kind": "Label", "keys": ["acme.io/gpu"], "value": "bad|worse", "meaning": "Unhealthy"}
    signals = SignalTable({"acme": own, "aws-rebalance": {"meaning": "Deadline"}, "cordon": {"meaning": "Ignore"}})

    assert [meanings(label("acme.io/gpu", value), signals) for value in ("worse", "not-bad")] == [["Unhealthy"], []]
    assert meanings(taint("aws-node-termination-handler/rebalance-recommendation"), signals) == ["Deadline"]
    assert meanings({"spec": {"unschedulable": True}}, signals) == []
    patterns = ErrorPatternTable(
        {"fabric": {"patterns": ["Read error on mlx5_\\d"], "role": "Culprit", "cause": "Node"}}
    )
    assert [patterns.classify(1, text).cause for text in ("Read error on mlx5_0", "Read error")] == ["Node", "Unknown"]


@pytest.mark.parametrize("row", [{"meening": "Ignore"}, {"meaning": "Panic"}, {"value": "("}])
def test_a_bad_row_is_named(row):
    with pytest.raises(TableError, match=f"signals.cordon is wrong: {next(iter(row))}"):
        SignalTable({"cordon": row})


@pytest.mark.parametrize(("value", "table"), [("signals", SIGNALS), ("errorPatterns", ErrorPatternTable())])
def test_every_row_has_a_source_and_is_known_to_the_chart(value, table):
    schema = json.loads((Path(__file__).parents[3] / "charts/rtj/values.schema.json").read_text())
    [names] = schema["properties"][value]["patternProperties"]

    assert re.findall(r"[\w-]+", names) == list(table.rows)
    assert all("source" in row.model_fields_set for row in table.rows.values())
