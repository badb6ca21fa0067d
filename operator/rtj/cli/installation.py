"""Finds the operator's Deployment and reads the chart's values from it, for `rtj doctor` and `rtj nodes`.

Many users may not read the Deployment. The commands then assume the chart's defaults.
"""

import json
from dataclasses import dataclass, field
from typing import Self

from rtj.api import names
from rtj.api.model import Json
from rtj.control.config import settings_from
from rtj.kube.errors import ApiError
from rtj.kube.sync_client import SyncClient
from rtj.policy.observed_state import PolicySettings

USUAL_NAMESPACE = "rtj-system"
_DEPLOYMENTS = "/apis/apps/v1/deployments"
_QUERY = {"labelSelector": names.OPERATOR_SELECTOR, "fieldSelector": "metadata.name=rtj"}


def find_operators(cluster: SyncClient) -> list[Json] | None:
    """Return the operator's Deployments, or None if the user may not list the namespaces that could hold one."""
    if (everywhere := list_if_allowed(cluster, _DEPLOYMENTS, **_QUERY)) is not None:
        return everywhere
    return list_if_allowed(cluster, cluster.within(_DEPLOYMENTS, namespace=USUAL_NAMESPACE), **_QUERY) or None


def list_if_allowed(cluster: SyncClient, path: str, **query: str) -> list[Json] | None:
    """Return the items at `path`, or None if the user may not list them."""
    try:
        return list(cluster.each(path, **query))
    except ApiError as error:
        if error.code != 403:
            raise
        return None


@dataclass(frozen=True)
class ChartValues:
    """The values that the operator was installed with. Unless `are_known`, these are the chart's defaults."""

    settings: PolicySettings = field(default_factory=PolicySettings)
    job_defaults: Json = field(default_factory=dict)
    sidecar: Json = field(default_factory=dict)
    are_known: bool = False

    @classmethod
    def of(cls, operators: list[Json] | None) -> Self:
        """Read the values from the environment of the first Deployment."""
        containers = operators[0]["spec"]["template"]["spec"]["containers"] if operators else []
        env = {each["name"]: each.get("value", "") for container in containers for each in container.get("env", ())}
        try:
            # The chart doubles each $, which the kubelet undoes.
            policy, defaults, sidecar = (
                json.loads(env.get(name, "{}").replace("$$", "$"))
                for name in ("RTJ_POLICY", "RTJ_JOB_DEFAULTS", "RTJ_SIDECAR")
            )
            return cls(settings_from(policy), defaults, sidecar, are_known=bool(policy))
        except (ValueError, TypeError):  # the values are in another release's format
            return cls()
