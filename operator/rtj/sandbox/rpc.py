"""How the caller's process reaches the processes inside a running sandbox.

A call is one JSON line each way, on a Unix socket in the state folder, which only the sandbox's owner can reach. The
control plane's process and each node's process `serve` one socket. `SandboxClient` joins those with the API server.
"""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rtj.sandbox.api import Api
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import GPU_RESOURCE, OPERATOR_NODE, ClusterConfig, StateFolder
from rtj.sandbox.processes import wait_until

_CALL_TIMEOUT_SECONDS = 600

READY_TIMEOUT_SECONDS = 120
_NOT_READY_TAINTS = {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


class RpcUnreachable(SandboxError):
    """Nothing listens on the socket, or the listener ended before it answered."""


def serve(path: Path, handlers: Mapping[str, Callable[..., object]]) -> None:
    """Answer calls on the socket `path`, one at a time, in a background thread."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self) -> None:
            name, arguments = json.loads(self.rfile.readline())
            try:
                reply = {"result": handlers[name](*arguments)}
            except (SandboxError, OSError) as error:
                reply = {"error": str(error)}
            self.wfile.write(json.dumps(reply).encode() + b"\n")

    path.unlink(missing_ok=True)
    server = socketserver.UnixStreamServer(str(path), Handler)
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()


def call(path: Path, name: str, *arguments: object) -> Any:
    """Call the handler `name` of the process that serves `path`, and return its result."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as replies:
            connection.settimeout(_CALL_TIMEOUT_SECONDS)
            # A socket's path may hold only 107 bytes, and the folder's may be longer.
            connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            connection.sendall(json.dumps([name, arguments]).encode() + b"\n")
            reply = json.loads(replies.readline())
    except (OSError, ValueError) as error:
        raise RpcUnreachable(
            f"The sandbox's {path.stem} does not answer: see the logs in {path.parent}/logs. "
            "If another version of rtj started it, run `rtj sandbox down` and `up`."
        ) from error
    finally:
        os.close(folder)
    if "error" in reply:
        raise SandboxError(reply["error"])
    return reply["result"]


class SandboxClient:
    """A client of one running sandbox: its API server, its control plane's process and its nodes' processes."""

    def __init__(self, state: StateFolder) -> None:
        self.state = state
        self.config = ClusterConfig.read(state.config)
        self.api = Api("127.0.0.1", self.config.port, state.pki / "ca.crt", self.config.token)

    def call_control_plane(self, request: str, argument: str | float) -> Any:
        return call(self.state.control_plane_socket, request, argument)

    def call_node(self, node: str, request: str, *arguments: object) -> Any:
        return call(self.state.node_socket(self.config.machine(node)), request, *arguments)

    def node(self, name: str) -> Any:
        """Return the Node object, or None if it has been deleted."""
        return self.api.get(f"/api/v1/nodes/{self.config.machine(name).name}")

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        wait_until(condition, READY_TIMEOUT_SECONDS, what)

    def bring_into_service(self, name: str) -> None:
        """Wait until pods can be scheduled on the node, and give it its GPUs, which a kubelet zeroes when it starts."""
        self.wait_for(
            lambda: is_ready_since_boot(self.call_control_plane("boot_id", name), self.node(name)),
            f"{name} to be Ready",
        )
        if name != OPERATOR_NODE and self.config.gpus:
            gpus = {GPU_RESOURCE: str(self.config.gpus)}
            self.api.patch(f"/api/v1/nodes/{name}/status", {"status": {"capacity": gpus, "allocatable": gpus}})


def is_ready_since_boot(boot_id: str, node: Mapping[str, Any] | None) -> bool:
    """Return whether the node is Ready in the boot `boot_id`. One that was off briefly still shows the last boot."""
    if node is None or node["status"]["nodeInfo"]["bootID"] != boot_id:
        return False
    conditions = {condition["type"]: condition["status"] for condition in node["status"].get("conditions", [])}
    taints = {taint["key"] for taint in node["spec"].get("taints", [])}
    return conditions.get("Ready") == "True" and not taints & _NOT_READY_TAINTS
