"""What a pod asks of a node, added up as the scheduler does it."""

from rtj.api.model import Json
from rtj.api.resources import Amounts, amounts_in, requests_in


def requests_of(pod_spec: Json, last_sidecar: Amounts | None = None) -> Amounts:
    """Init containers run one at a time, each beside the sidecars before it."""
    running, peak = Amounts(), Amounts()
    for container in pod_spec.get("initContainers") or ():
        own = requests_in(container.get("resources"))
        if container.get("restartPolicy") == "Always":
            running += own
        else:
            peak |= running + own
    running += last_sidecar or Amounts()
    for container in pod_spec["containers"]:
        running += requests_in(container.get("resources"))
    return (running | peak | requests_in(pod_spec.get("resources"))) + amounts_in(pod_spec.get("overhead"))
