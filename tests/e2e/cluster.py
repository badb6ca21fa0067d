"""What end-to-end tests use to drive the sandbox, the way a user would: with kubectl and helm."""

import json
import os
import subprocess
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rtj.sandbox import Sandbox
from tests import waiting

REPOSITORY = Path(__file__).resolve().parents[2]
REAL_IMAGE = "rtj.local/rtj:test"


def wait_for(condition, timeout=60, what="a condition"):
    """Conditions here run kubectl, so they are asked less often."""
    return waiting.wait_for(condition, what, timeout, pause=0.2)


class CommandFailed(AssertionError):
    """The message holds what the command wrote to stderr."""


class Cluster:
    def __init__(self, sandbox: Sandbox) -> None:
        self.sandbox = sandbox
        self.shared = sandbox.shared
        self.workers = sandbox.workers
        self.faults = sandbox.faults
        self.env = os.environ | sandbox.env() | {"RTJ_SANDBOX_DIR": str(sandbox.path)}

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

    def get(self, *arguments: str) -> Any:
        """Return what `kubectl get` finds: one object, or a list's object with its "items"."""
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def apply(self, *manifests: Mapping[str, Any] | str) -> None:
        """Apply objects, or YAML texts."""
        documents = [manifest if isinstance(manifest, str) else json.dumps(manifest) for manifest in manifests]
        # The leading separator makes kubectl read the stream as YAML, also when it starts with JSON.
        self.kubectl("apply", "--filename=-", stdin="".join(f"---\n{document}\n" for document in documents))
