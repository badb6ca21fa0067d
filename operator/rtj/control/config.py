"""The operator's settings, which the chart passes in the environment and in a mounted Secret."""

import json
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rtj.manifests.pod import Sidecar
from rtj.policy.situation import Settings

PORT = 8443
_SECRET = Path("/etc/rtj/tls")


@dataclass(frozen=True)
class Config:
    sidecar: Sidecar
    settings: Settings
    webhook_token: str
    tls: ssl.SSLContext

    @classmethod
    def load(cls, env: Mapping[str, str]) -> Self:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(_SECRET / "tls.crt", _SECRET / "tls.key")
        return cls(
            sidecar=Sidecar(operator_ca=(_SECRET / "ca.crt").read_text(), **json.loads(env["RTJ_SIDECAR"])),
            settings=Settings(**json.loads(env["RTJ_POLICY"])),
            webhook_token=(_SECRET / "webhook-token").read_text(),
            tls=tls,
        )
