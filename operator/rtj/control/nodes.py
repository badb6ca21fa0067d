"""What the operator keeps of nodes: their kinds of device, and the few signs on them that mean something."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from rtj.api.model import Json
from rtj.api.signs import sign_of_event, signs_of_node
from rtj.control.store import Store
from rtj.tables.signals import Finding, Signals


@dataclass(frozen=True, slots=True)
class _View:
    """Of a node, or of an event about one."""

    uid: str
    node: str
    findings: tuple[Finding, ...]
    devices: frozenset[str] = frozenset()


class Nodes:
    def __init__(self, signals: Signals, on_findings_changed: Callable[[str], None]) -> None:
        self._signals = signals
        self._on_findings_changed = on_findings_changed
        self._views: defaultdict[str, dict[str, _View]] = defaultdict(dict)
        self._counts: Counter[frozenset[str]] = Counter()
        self.nodes = Store(self._read_node, self._node_changed)
        self.events = Store(self._read_event, self._view_changed)
        self.findings: dict[str, tuple[Finding, ...]] = {}

    def count_with(self, devices: Collection[str]) -> int:
        return sum(count for offered, count in self._counts.items() if offered.issuperset(devices))

    def _read_node(self, body: Json) -> _View:
        devices = frozenset(name for name in body.get("status", {}).get("capacity", {}) if "/" in name)
        return _View(
            body["metadata"]["uid"], body["metadata"]["name"], self._signals.read(signs_of_node(body)), devices
        )

    def _read_event(self, body: Json) -> _View | None:
        findings = self._signals.read([sign_of_event(body)])
        return _View(body["metadata"]["uid"], body["involvedObject"]["name"], findings) if findings else None

    def _node_changed(self, before: _View | None, after: _View | None) -> None:
        if before:
            self._counts[before.devices] -= 1
        if after:
            self._counts[after.devices] += 1
        self._view_changed(before, after)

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
