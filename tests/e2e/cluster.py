"""What end-to-end tests use to drive the sandbox, the way a user would: with kubectl and helm."""

import json
import os
import ssl
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

import yaml

from rtj.sandbox import Sandbox
from rtj.sandbox.faults import SPOT_TAINT
from tests import waiting

REPOSITORY = Path(__file__).resolve().parents[2]
RTJ = Path(sys.executable).with_name("rtj")
TAINT = "{key}={value}:{effect}".format(**SPOT_TAINT)  # as kubectl takes it
REAL_IMAGE = "rtj.local/rtj:test"
_COLLECTIONS = {
    "rtj": "/apis/rtj.dev/v1alpha1/namespaces/{namespace}/resilienttrainingjobs",
    "pods": "/api/v1/namespaces/{namespace}/pods",
    "events": "/api/v1/namespaces/{namespace}/events",
    "nodes": "/api/v1/nodes",
}


def wait_for(condition, timeout=60, what="a condition"):
    """Conditions here ask the API server, so they are asked less often."""
    return waiting.wait_for(condition, what, timeout, pause=0.1)


def stand_in(kind: str, group: str, version: str) -> dict[str, Any]:
    """A CRD that takes anything, for another project's kind."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    names = {"kind": kind, "plural": f"{kind.lower()}s"}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{names['plural']}.{group}"},
        "spec": {"group": group, "scope": "Namespaced", "names": names, "versions": versions},
    }


class CommandFailed(AssertionError):
    """The message holds what the command wrote to stderr."""


class Cluster:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.shared = sandbox.shared
        self.workers = sandbox.workers
        self.faults = sandbox.faults
        self.env = os.environ | sandbox.env() | {"RTJ_SANDBOX_DIR": str(sandbox.path)}
        config = yaml.safe_load(Path(self.env["KUBECONFIG"]).read_text())
        server = config["clusters"][0]["cluster"]
        self._address = urlsplit(server["server"]).netloc
        self._tls = ssl.create_default_context(cafile=server["certificate-authority"])
        self._headers = {"Authorization": f"Bearer {config['users'][0]['user']['token']}"}

    def run(self, *command: str | Path, stdin: str = "", check: bool = True) -> str:
        """Run a command in the repository's root, with the sandbox's environment, and return its output."""
        result = subprocess.run(command, input=stdin, env=self.env, cwd=REPOSITORY, capture_output=True, text=True)
        if check and result.returncode:
            raise CommandFailed(f"{' '.join(map(str, command))} exited with {result.returncode}:\n{result.stderr}")
        return result.stdout

    def kubectl(self, *arguments: str | Path, stdin: str = "", check: bool = True) -> str:
        return self.run("kubectl", *arguments, stdin=stdin, check=check)

    def helm(self, *arguments: str | Path, stdin: str = "", check: bool = True) -> str:
        return self.run("helm", *arguments, stdin=stdin, check=check)

    def heal(self) -> None:
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.faults.heal, self.workers))

    def get(self, kind: str, name: str = "", namespace: str = "default", **query: str) -> Any:
        """Return one object, or a list's object with its "items". Polling with kubectl would take a third of a core."""
        path = f"{_COLLECTIONS[kind].format(namespace=namespace)}/{name}".rstrip("/")
        with closing(HTTPSConnection(self._address, context=self._tls, timeout=60)) as connection:
            connection.request("GET", f"{path}?{urlencode(query)}", headers=self._headers)
            response = connection.getresponse()
            answer = json.load(response)
        assert response.status == 200, answer["message"]
        return answer

    def apply(self, *manifests: Mapping[str, Any] | str) -> None:
        """Apply objects, or YAML texts."""
        documents = [manifest if isinstance(manifest, str) else json.dumps(manifest) for manifest in manifests]
        # The leading separator makes kubectl read the stream as YAML, also when it starts with JSON.
        self.kubectl("apply", "--filename=-", stdin="".join(f"---\n{document}\n" for document in documents))
