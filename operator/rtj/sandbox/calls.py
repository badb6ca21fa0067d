"""Calls into the sandbox: one JSON line each way, on a Unix socket that only the sandbox's owner can reach."""

import json
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from rtj.sandbox.errors import SandboxError

_TIMEOUT_SECONDS = 600


class Unreachable(SandboxError):
    """Nothing listens on the socket, or the listener ended before it answered."""


def serve(path: Path, handlers: Mapping[str, Callable[..., object]]) -> None:
    """Answer calls one at a time, in the background."""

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
    folder = os.open(path.parent, os.O_PATH)
    try:
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile() as replies:
            connection.settimeout(_TIMEOUT_SECONDS)
            # A socket's path may hold only 107 bytes, and the folder's may be longer.
            connection.connect(f"/proc/self/fd/{folder}/{path.name}")
            connection.sendall(json.dumps([name, arguments]).encode() + b"\n")
            reply = json.loads(replies.readline())
    except (OSError, ValueError) as error:
        raise Unreachable(
            f"The sandbox's {path.stem} does not answer: see the logs in {path.parent}/logs. "
            "If another version of rtj started it, run `rtj sandbox down` and `up`."
        ) from error
    finally:
        os.close(folder)
    if "error" in reply:
        raise SandboxError(reply["error"])
    return reply["result"]
