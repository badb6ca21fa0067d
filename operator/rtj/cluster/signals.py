"""Reads node signals, and classifies them by the table in `signals.yaml`.

A node signal is anything that other software writes on a node or a pod to say that it is unhealthy or about to go: a
taint, a label, a condition, an event or a cloud's notice. `signals_of_node` and its siblings bring all of them into one
shape, and `SignalTable.classify` picks out those that a row gives a meaning. The policy acts only on that meaning, so a
new signal needs a row and no code.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum

from pydantic import Field

from rtj.api.model import Json
from rtj.cluster.tables import Pattern, TableRow, load_table

CORDON_TAINT = "node.kubernetes.io/unschedulable"
_MAX_TEXT_CHARACTERS = 300
_ROUTINE_POD_CONDITIONS = ("Ready", "ContainersReady", "Initialized", "PodScheduled", "PodReadyToStartContainers")


class SignalKind(StrEnum):
    TAINT = "Taint"
    LABEL = "Label"
    CONDITION = "Condition"
    ALLOCATABLE = "Allocatable"
    EVENT = "Event"
    CLOUD = "Cloud"
    POD_CONDITION = "PodCondition"
    POD_REASON = "PodReason"


@dataclass(frozen=True, slots=True)
class NodeSignal:
    kind: SignalKind
    key: str
    value: str = ""
    text: str = ""  # the reason and the message, or a taint's effect


def signals_of_node(body: Json) -> Iterator[NodeSignal]:
    spec, status = body.get("spec", {}), body.get("status", {})
    taints = spec.get("taints", [])
    if spec.get("unschedulable") and not any(taint["key"] == CORDON_TAINT for taint in taints):
        taints = [*taints, {"key": CORDON_TAINT, "effect": "NoSchedule"}]  # a controller adds it a moment later
    for taint in taints:
        yield NodeSignal(SignalKind.TAINT, taint["key"], taint.get("value", ""), taint["effect"])
    for key, value in body["metadata"].get("labels", {}).items():
        yield NodeSignal(SignalKind.LABEL, key, value)
    for condition in status.get("conditions", []):
        yield NodeSignal(SignalKind.CONDITION, condition["type"], condition["status"], _text(condition))
    for key, capacity in status.get("capacity", {}).items():
        usable = status.get("allocatable", {}).get(key, capacity)
        if "/" in key and (usable != capacity or usable == "0"):
            yield NodeSignal(SignalKind.ALLOCATABLE, key, f"{usable} of {capacity}")


def signals_of_pod(status: Json) -> Iterator[NodeSignal]:
    for condition in status.get("conditions", []):
        if condition["status"] == "True" and condition["type"] not in _ROUTINE_POD_CONDITIONS:
            yield NodeSignal(SignalKind.POD_CONDITION, condition["type"], condition.get("reason", ""), _text(condition))
    if reason := status.get("reason"):
        yield NodeSignal(SignalKind.POD_REASON, reason, text=_text(status))


def signal_of_event(body: Json) -> NodeSignal:
    return NodeSignal(SignalKind.EVENT, body.get("reason", ""), text=_text(body))


def _text(item: Json) -> str:
    return ": ".join(filter(None, (item.get("reason"), item.get("message"))))[:_MAX_TEXT_CHARACTERS]


SHORTEST_NOTICE_SECONDS = 15.0  # GKE Spot's; assumed wherever the notice is unknown

_XIDS = re.compile(r"(?i)xids?\W{0,3}(?:PCI:[^)]*\): )?(\d{1,9}(?:, ?\d{1,9}\b)*)")
_XID_KEYS = re.compile(r'"(\d{1,9})": ?true')  # GKE's reason is a JSON map


class SignalClass(StrEnum):
    DEADLINE = "Deadline"  # a preemption notice: save and move before it ends
    UNHEALTHY = "Unhealthy"  # save now, and move when a replacement is warm
    DOWN = "Down"  # keep new pods off, and help to confirm that the node is lost
    ADVICE = "Advice"  # save once, and train on
    PAUSE = "Pause"  # the machine freezes for a while: wait out its silence
    IGNORE = "Ignore"


class SignalRule(TableRow):
    """One row of `signals.yaml`. docs/signals.md explains the fields."""

    kind: SignalKind
    keys: tuple[str, ...] = Field(min_length=1)
    value: Pattern | None = None
    text: Pattern | None = None
    harmless_xids: frozenset[int] = frozenset()
    meaning: SignalClass
    seconds: float = Field(SHORTEST_NOTICE_SECONDS, ge=0)

    def applies_to(self, signal: NodeSignal) -> bool:
        if self.value is None and signal.kind is SignalKind.CONDITION and signal.value != "True":
            return False
        if (self.value and not self.value.fullmatch(signal.value)) or (self.text and not self.text.search(signal.text)):
            return False
        lists = (*_XIDS.findall(signal.text), *_XID_KEYS.findall(signal.text))
        xids = {int(number) for numbers in lists for number in numbers.split(",")}
        return not (xids and xids <= self.harmless_xids)


@dataclass(frozen=True, slots=True)
class ClassifiedSignal:
    signal: NodeSignal
    meaning: SignalClass
    seconds: float  # the notice of a DEADLINE, or the longest PAUSE


class SignalTable:
    """The built-in rows, with the chart's value `signals` laid over them."""

    def __init__(self, overrides: Mapping[str, Json] | None = None) -> None:
        self.rows = load_table("signals", SignalRule, overrides or {})
        self._by_key: defaultdict[tuple[SignalKind, str], list[SignalRule]] = defaultdict(list)
        for row in self.rows.values():
            for key in row.keys:
                self._by_key[row.kind, key].append(row)

    def classify(self, signals: Iterable[NodeSignal]) -> tuple[ClassifiedSignal, ...]:
        """Return the signals that mean something. For each, the first row that applies decides."""
        classified = []
        for signal in signals:
            row = next((row for row in self._by_key.get((signal.kind, signal.key), ()) if row.applies_to(signal)), None)
            if row and row.meaning is not SignalClass.IGNORE:
                classified.append(ClassifiedSignal(signal, row.meaning, row.seconds))
        return tuple(classified)
