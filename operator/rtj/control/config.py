"""The operator's settings, which the chart passes in the environment and in a mounted Secret."""

import json
import ssl
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rtj.api.defaults import problems_in
from rtj.api.model import Json
from rtj.api.units import requests_in
from rtj.cluster.error_patterns import ErrorPatternTable
from rtj.cluster.signals import SignalTable
from rtj.manifests.sidecar import SidecarConfig
from rtj.policy.observed_state import PolicySettings
from trainer_sidecar.protocol.durations import parse_duration

PORT = 8443
_SECRET = Path("/etc/rtj/tls")
_WEBHOOKS_HOST = "rtj-webhooks."


class BadDefaultsError(Exception):
    """The chart's value `jobDefaults` is invalid."""


def settings_from(values: Json) -> PolicySettings:
    """Read RTJ_POLICY, whose keys the chart's deployment.yaml sets. A value that the user set to null is left out."""
    given = {name: value for name, value in values.items() if value is not None}
    if duration := given.pop("quarantine_duration", None):
        given["quarantine_seconds"] = parse_duration(duration)
    if "quarantine_share" in given:
        given["quarantine_share"] = float(given["quarantine_share"])  # Helm's --set makes a fraction a string
    if given.get("autoscaler") == "auto":
        del given["autoscaler"]
    given["sidecar_requests"] = requests_in(given.pop("sidecar_resources", None))
    signals, error_patterns = (
        SignalTable(given.pop("signals", None)),
        ErrorPatternTable(given.pop("error_patterns", None)),
    )
    return PolicySettings(signals=signals, error_patterns=error_patterns, **given)


def _server_context(name: str) -> ssl.SSLContext:
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(_SECRET / f"{name}.crt", _SECRET / f"{name}.key")
    tls.num_tickets = 0  # no client resumes a session
    return tls


def _tls() -> ssl.SSLContext:
    """Serve two certificates, chosen by SNI: one for sidecars and one for the webhooks' Service.

    Each has its own CA, whose key the chart discards, so the CA that running pods trust can't sign a second one.
    """
    tls, for_webhooks = _server_context("tls"), _server_context("webhooks")

    def choose(connection: ssl.SSLSocket | ssl.SSLObject, name: str | None, _: object) -> None:
        if name and name.startswith(_WEBHOOKS_HOST):
            connection.context = for_webhooks

    tls.sni_callback = choose
    return tls


@dataclass(frozen=True)
class OperatorConfig:
    sidecar: SidecarConfig
    settings: PolicySettings
    job_defaults: Json
    webhook_token: str
    tls: ssl.SSLContext
    own_namespace: str
    own_name: str
    namespaces: Sequence[str]  # those that it serves; none means all
    extra_job_ingress: Sequence[Json] | None  # None if jobs get no NetworkPolicy

    @classmethod
    def load(cls, env: Mapping[str, str]) -> Self:
        token, defaults = (_SECRET / "webhook-token").read_text(), json.loads(env.get("RTJ_JOB_DEFAULTS", "{}"))
        if problems := problems_in(defaults):
            raise BadDefaultsError("; ".join(f"jobDefaults.{problem}" for problem in problems))
        return cls(
            sidecar=SidecarConfig(operator_ca=(_SECRET / "ca.crt").read_text(), **json.loads(env["RTJ_SIDECAR"])),
            settings=replace(settings_from(json.loads(env["RTJ_POLICY"])), secret=(_SECRET / "tls.key").read_bytes()),
            job_defaults=defaults,
            webhook_token=token,
            tls=_tls(),
            own_namespace=env["POD_NAMESPACE"],
            own_name=env["POD_ID"],
            namespaces=json.loads(env["RTJ_NAMESPACES"]),
            extra_job_ingress=json.loads(env["RTJ_JOB_INGRESS"]),
        )
