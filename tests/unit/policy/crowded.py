"""Simulated jobs that share a few nodes, with a scheduler and a clock."""

from collections import Counter

from rtj.api.units import amounts_in
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity, requests_of
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.cluster.signals import NodeSignal, SignalKind
from tests.unit.policy.world import SPOT, World

NO_ROOM = PendingReason(PendingStage.SCHEDULER, text="0/4 nodes are available: 4 Insufficient nvidia.com/gpu")


def template(limits=None, **pod):
    resources = {"limits": limits or {"nvidia.com/gpu": 1}}
    return {"spec": {"containers": [{"name": "trainer", "command": ["python", "t.py"], "resources": resources}], **pod}}


class Crowd:
    """Each node holds one pod. Pods are warm as soon as they are placed, and ranks obey at once."""

    def __init__(self, nodes):
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        self.gone = set()
        self.worlds = []
        self.broken = None  # what holds up every placed pod
        self.sizes = []  # of the first job's attempts

    def submit(self, **spec):
        world = World(**{"template": template(), **spec})
        world.uid = f"job{len(self.worlds)}"
        world.now = self.worlds[0].now if self.worlds else world.now
        self.worlds.append(world)
        return world

    def preempt(self, node):
        self.gone.add(node)
        for world in self.worlds:
            world.signals[node] = [NodeSignal(SignalKind.TAINT, SPOT, text="NoSchedule")]

    def power_off(self, node):
        self.gone.add(node)
        for world in self.worlds:
            for pod in [pod for pod in world.pods.values() if pod.node == node]:
                world.power_off(pod)

    def heal(self, node):
        self.gone.discard(node)
        for world in self.worlds:
            world.signals.pop(node, None)
            world.cut_off -= {pod.ip for pod in world.pods.values() if pod.node == node}

    def held(self, world):
        return sum(pod.node is not None for pod in world.pods.values())

    def run(self, seconds, until=lambda: False):
        """Return how long it ran."""
        for second in range(seconds):
            if until():
                return second
            for world in self.worlds:
                self._tick(world)
            self._schedule()
        return seconds

    def _tick(self, world):
        if world.wants_survey:
            world.survey = ClusterCapacity(world.now, self._rooms())
        if world.cut_off & {pod.ip for pod in world.running()}:
            world.now += 1
        else:
            world.step(settle=False)
        for pod in world.running():
            if world.run(pod).progress:
                world._advance(pod, saves_on_stop=True, last_step=10**6)
        world.settle()
        if any(world.told_to_stop()):
            world.save_and_stop()
            world.settle()
        for pod in [pod for pod in world.pods.values() if pod.deleting and pod.ip not in world.cut_off]:
            world.remove(pod)
        if world is self.worlds[0] and world.status.attempt > len(self.sizes):
            self.sizes.append(world.status.replicas)

    def _schedule(self):
        """Jobs take turns, which is how two come to hold a part each."""
        pending = [(pod, world) for world in self.worlds for pod in world.pods.values() if pod.node is None]
        for pod, world in sorted(pending, key=lambda item: item[0].node_rank):
            taken = self.gone | set(self._occupants()) | pod.avoided_nodes
            node = next((node for node in self.nodes if node not in taken), None)
            if pod.uid not in world.pods:
                continue
            if node is None:
                world.change_pod(pod, pending_reason=NO_ROOM)
            elif self.broken:
                world.change_pod(pod, node=node, scheduled_at=world.now, pending_reason=self.broken)
            else:
                world.warm_up(pod, node=node)

    def _occupants(self):
        return Counter(pod.node for world in self.worlds for pod in world.pods.values() if pod.node)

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
