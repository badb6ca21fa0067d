import pytest
from kubernetes.utils import parse_quantity

from rtj.api.units import amounts_in
from rtj.cluster.nodes import requests_of


@pytest.mark.parametrize(
    "quantity", ["1", 96, 0.5, "50m", "1.5Gi", "2Ti", "128974848", "129M", "1k", "12e6", "1E", ".5"]
)
def test_quantities_are_read_as_the_kubernetes_client_reads_them(quantity):
    assert amounts_in({"x": quantity})["x"] == parse_quantity(quantity) * 1000


def test_an_invalid_quantity_is_left_out():
    assert amounts_in({"cpu": "lots", "memory": None, "x": "1e9999"}) == {}


def cpus(count, **fields):
    return {"resources": {"requests": {"cpu": count}}, **fields}


@pytest.mark.parametrize(
    ("pod", "total"),
    [
        ({"containers": [cpus(1), {"resources": {"limits": {"cpu": 2}}}, {"resources": None}]}, 3),
        ({"containers": [cpus(1)], "initContainers": [cpus(2, restartPolicy="Always")]}, 3),
        ({"containers": [cpus(1)], "initContainers": [cpus(2, restartPolicy="Always"), cpus(5)]}, 7),
        ({"containers": [cpus(1)], "initContainers": [cpus(5), cpus(2, restartPolicy="Always")]}, 5),
        ({"containers": [cpus(1)], "overhead": {"cpu": 1}, **cpus(4)}, 5),
    ],
)
def test_a_pods_requests_add_up_as_in_the_scheduler(pod, total):
    assert requests_of(pod) == {"cpu": total * 1000}
