"""What the operator keeps of nodes: which jobs they suit, and the few signs on them that mean something."""

import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from rtj.api.model import Json
from rtj.api.spec import JobSpec
from rtj.cluster.nodes import admits
from rtj.cluster.signals import ClassifiedSignal, SignalTable, signal_of_event, signals_of_node
from rtj.control.store import Store

_MAX_POOLS = 1000


@dataclass(frozen=True, slots=True)
class _Traits:
    devices: frozenset[str]
    labels: dict[str, str]


@dataclass(frozen=True, slots=True)
class _View:
    """Of a node, or of an event about one."""

    uid: str
    node: str
    findings: tuple[ClassifiedSignal, ...]
    traits: _Traits | None = None


class Nodes:
    def __init__(self, signals: SignalTable, on_findings_changed: Callable[[str], None]) -> None:
        self._signals = signals
        self._on_findings_changed = on_findings_changed
        self._views: defaultdict[str, dict[str, _View]] = defaultdict(dict)
        self._pools: dict[str, frozenset[str]] = {}  # by template hash
        self.nodes = Store(self._read_node, self._node_changed)
        self.events = Store(self._read_event, self._view_changed)
        self.findings: dict[str, tuple[ClassifiedSignal, ...]] = {}

    def pool_of(self, spec: JobSpec) -> frozenset[str]:
        """Return the nodes that have the job's kinds of device, and that its template admits."""
        if spec.template_hash not in self._pools:
            if len(self._pools) >= _MAX_POOLS:
                self._pools.clear()
            # A node that has come back under its name may be seen before the old one is seen to be gone.
            newest = {
                node: view.traits for node, views in self._views.items() for view in views.values() if view.traits
            }
            self._pools[spec.template_hash] = frozenset(
                node
                for node, traits in newest.items()
                if traits.devices.issuperset(spec.devices) and admits(spec.template["spec"], node, traits.labels)
            )
        return self._pools[spec.template_hash]

    def _read_node(self, body: Json) -> _View:
        metadata, capacity = body["metadata"], body.get("status", {}).get("capacity", {})
        devices = frozenset(name for name, count in capacity.items() if "/" in name and count != "0")
        labels = {sys.intern(key): sys.intern(value) for key, value in metadata.get("labels", {}).items()}
        findings = self._signals.read(signals_of_node(body))
        return _View(metadata["uid"], metadata["name"], findings, _Traits(devices, labels))

    def _read_event(self, body: Json) -> _View | None:
        findings = self._signals.read([signal_of_event(body)])
        return _View(body["metadata"]["uid"], body["involvedObject"]["name"], findings) if findings else None

    def _node_changed(self, before: _View | None, after: _View | None) -> None:
        self._view_changed(before, after)
        if (before and before.traits) != (after and after.traits):
            self._pools.clear()

    def _view_changed(self, before: _View | None, after: _View | None) -> None:
        if before:
            del self._views[before.node][before.uid]
        if after:
            self._views[after.node][after.uid] = after
        for node in {view.node for view in (before, after) if view}:
            findings = tuple(finding for view in self._views[node].values() for finding in view.findings)
            if not self._views[node]:
                del self._views[node]
            if findings != self.findings.pop(node, ()):
                self._on_findings_changed(node)
            if findings:
                self.findings[node] = findings
