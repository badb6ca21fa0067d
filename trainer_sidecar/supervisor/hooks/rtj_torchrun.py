"""Inside torchrun: hands the call, already parsed by torch, to the supervisor."""

from __future__ import annotations

import os
import socket
import sys
from typing import Any

from trainer_sidecar.protocol import places
from trainer_sidecar.supervisor import messages
from trainer_sidecar.vitals.probe import probe


def take_over(launcher_api: Any) -> None:
    original = launcher_api.launch_agent

    def launch_agent(config: Any, entrypoint: Any, args: list[Any], *more: Any, **options: Any) -> Any:
        if getattr(entrypoint, "__name__", None) == "run_script_path":  # --run-path
            entrypoint = sys.executable
        if not isinstance(entrypoint, str):  # a function can't be run by another process
            return original(config, entrypoint, args, *more, **options)
        argv = (entrypoint, *map(str, args))
        _hand_off(
            messages.Handoff(argv, dict(os.environ), os.getcwd(), config.nproc_per_node, config.role, sys.executable)
        )
        return dict.fromkeys(range(config.nproc_per_node))

    launcher_api.launch_agent = launch_agent


def _hand_off(call: messages.Handoff) -> None:
    probe.close()  # this process is no rank after all
    sys.stdout.flush()
    sys.stderr.flush()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[places.SUPERVISOR_SOCKET_ENV])
        messages.send(connection, call, fds=[1, 2])
        if not connection.recv(4096):
            sys.exit("rtj: this call of torchrun was not run: a pod runs one at a time")
