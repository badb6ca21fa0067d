from rtj.api.units import ONE, Amounts
from rtj.cluster.nodes import ClusterCapacity, NodeCapacity
from rtj.control.capacity_scanner import pause_after


def capacity(nodes, pods_each):
    return ClusterCapacity(
        0, [NodeCapacity(f"node{index}", Amounts(), Amounts(pods=pods_each * ONE)) for index in range(nodes)]
    )


def test_the_pause_between_scans_grows_with_the_cluster():
    assert pause_after(ClusterCapacity(0)) == pause_after(capacity(nodes=5, pods_each=10)) == 3
    assert pause_after(capacity(nodes=5000, pods_each=3)) == 100
