"""Simulated jobs that share a few nodes, with a scheduler and a clock."""

from collections import Counter

from rtj.api.units import amounts_in
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity, requests_of
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.simulation import SPOT, Simulation

NO_ROOM = PendingReason(PendingStage.SCHEDULER, text="0/4 nodes are available: 4 Insufficient nvidia.com/gpu")


def template(limits=None, **pod):
    resources = {"limits": limits or {"nvidia.com/gpu": 1}}
    return {"spec": {"containers": [{"name": "trainer", "command": ["python", "t.py"], "resources": resources}], **pod}}


class SharedCluster:
    """Each node holds one pod. Pods are warm as soon as they are placed, and ranks obey at once."""

    def __init__(self, nodes):
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self.gone = set()
        self.sims = []
        self.broken = None  # what holds up every placed pod
        self.sizes = []  # of the first job's attempts

    def submit(self, **spec):
        sim = Simulation(**{"template": template(), **spec})
        sim.uid = f"job{len(self.sims)}"
        sim.now = self.sims[0].now if self.sims else sim.now
        self.sims.append(sim)
        return sim

    def preempt(self, node):
        self.gone.add(node)
        for sim in self.sims:
            sim.signals[node] = [NodeSignal(SignalKind.TAINT, SPOT, text="NoSchedule")]

    def power_off(self, node):
        self.gone.add(node)
        for sim in self.sims:
            for pod in [pod for pod in sim.pods.values() if pod.node == node]:
                sim.power_off(pod)

    def heal(self, node):
        self.gone.discard(node)
        for sim in self.sims:
            sim.signals.pop(node, None)
            sim.cut_off -= {pod.ip for pod in sim.pods.values() if pod.node == node}

    def held(self, sim):
        return sum(pod.node is not None for pod in sim.pods.values())

    def run(self, seconds, until=lambda: False):
        """Return how long it ran."""
        for second in range(seconds):
            if until():
                return second
            for sim in self.sims:
                self._tick(sim)
            self._schedule()
        return seconds

    def _tick(self, sim):
        if sim.wants_capacity_scan:
            sim.capacity = ClusterCapacity(sim.now, self._rooms())
        if sim.cut_off & {pod.ip for pod in sim.running()}:
            sim.now += 1
        else:
            sim.step(reconcile=False)
        for pod in sim.running():
            if sim.run(pod).progress:
                sim._advance(pod, saves_on_stop=True, last_step=10**6)
        sim.reconcile()
        if any(sim.told_to_stop()):
            sim.save_and_stop()
            sim.reconcile()
        for pod in [pod for pod in sim.pods.values() if pod.deleting and pod.ip not in sim.cut_off]:
            sim.remove(pod)
        if sim is self.sims[0] and sim.status.attempt > len(self.sizes):
            self.sizes.append(sim.status.replicas)

    def _schedule(self):
        """Jobs take turns, which is how two come to hold a part each."""
        pending = [(pod, sim) for sim in self.sims for pod in sim.pods.values() if pod.node is None]
        for pod, sim in sorted(pending, key=lambda item: item[0].node_rank):
            taken = self.gone | set(self._occupants()) | pod.avoided_nodes
            node = next((node for node in self.nodes if node not in taken), None)
            if pod.uid not in sim.pods:
                continue
            if node is None:
                sim.change_pod(pod, pending_reason=NO_ROOM)
            elif self.broken:
                sim.change_pod(pod, node=node, scheduled_at=sim.now, pending_reason=self.broken)
            else:
                sim.warm_up(pod, node=node)

    def _occupants(self):
        return Counter(pod.node for sim in self.sims for pod in sim.pods.values() if pod.node)

    def _rooms(self):
        taint, occupants = NodeSignal(SignalKind.TAINT, SPOT, text="NoSchedule"), self._occupants()
        return [
            NodeCapacity(
                node,
                amounts_in({"nvidia.com/gpu": 1, "pods": 110}),
                requests_of(template()["spec"]) if occupants[node] else Counter(),
                taints=[taint] * (node in self.gone),
            )
            for node in self.nodes
        ]
