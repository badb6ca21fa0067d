"""Runs in a rank, and lets its script form process groups as it could without rtj.

The attempt's store belongs to the supervisor, as it does to torchrun's agent. That breaks two things, which are mended
here: torch would host no store on any other port, and a second process group would read the addresses of the first.

It also notices when a script that rtj has assumed to be a rank starts ranks itself, and asks for a relaunch in which
the script runs once per pod.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from typing import Any

from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import Function, Purpose


def install() -> None:
    if len((assumed := os.environ.get(constants.ASSUMED_RANK_ENV, "")).split()) == 3:
        os.environ[constants.ASSUMED_RANK_ENV] = f"{assumed} {os.getpid()}"
    world_size = os.environ.get("WORLD_SIZE", "")
    patches.install(Purpose.RENDEZVOUS, lambda original: _wrap_rendezvous(original, world_size))
    if constants.SCRIPT_ENV in os.environ:
        patches.install(Purpose.OWN_STORE, _wrap_create_store)
    if assumed:  # then `torchrun.py`, which patches `launch_agent` too, is not in use
        patches.install(Purpose.SPAWN, _wrap_start_processes)
        patches.install(Purpose.TORCHRUN, _wrap_launch_agent)


def _is_supervisors_store(port: object) -> bool:
    return str(port) == os.environ.get(constants.STORE_PORT_ENV)


def _wrap_create_store(original: Function) -> Function:
    """Let rank 0 host a store on any port but the supervisor's."""
    module: Any = sys.modules["torch.distributed.rendezvous"]
    uses_agent_store = module._torchelastic_use_agent_store

    def create_store(hostname: str, port: int, *more: Any, **options: Any) -> Any:
        module._torchelastic_use_agent_store = uses_agent_store if _is_supervisors_store(port) else lambda: False
        try:
            return original(hostname, port, *more, **options)
        finally:
            module._torchelastic_use_agent_store = uses_agent_store

    return create_store


def _wrap_rendezvous(original: Function, launched_size: str) -> Function:
    """Give each further process group keys of its own in the supervisor's store."""

    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        _check_assumed_rank(_given_or_variable(rank, "RANK"), _given_or_variable(world_size, "WORLD_SIZE"))
        store, rank, world_size = next(original(url, rank, world_size, **options))
        if _is_supervisors_store(getattr(store, "port", "")):
            # Counted in the store, since another process may have made the last group.
            count = store.add(f"rtj/groups/{world_size}/{rank}", 1)
            if count > 1 or str(world_size) != launched_size:
                store = sys.modules["torch.distributed"].PrefixStore(f"rtj/group-{count}-of-{world_size}", store)
        yield store, rank, world_size

    return rendezvous


def _given_or_variable(given: int, variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if given == -1 and text.isdecimal() else given


def _check_assumed_rank(rank: int, world_size: int) -> None:
    """This process is joining a group. If it is a child of the script, with another rank, the script is a launcher."""
    if not (assumed := _assumed_rank()):
        return
    own_rank, own_size, nproc, pid = assumed
    is_large = world_size >= nproc or os.getppid() == pid  # a smaller group may be a rank's inference engine
    if pid == os.getpid():
        del os.environ[constants.ASSUMED_RANK_ENV]  # it is a rank, whatever it starts from now on
    elif nproc > 1 and world_size > 1 and is_large and (rank, world_size) != (own_rank, own_size):
        _request_per_pod_relaunch("The script starts ranks of its own")


def _wrap_start_processes(original: Function) -> Function:
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        if (assumed := _assumed_rank()) and nprocs == assumed[2] > 1:
            _request_per_pod_relaunch("The script spawns ranks of its own")
        return original(fn, args, nprocs, *more, **options)

    return start_processes


def _wrap_launch_agent(original: Function) -> Function:
    def launch_agent(*arguments: Any, **options: Any) -> Any:
        if _assumed_rank():
            _request_per_pod_relaunch("The script calls torchrun")
        return original(*arguments, **options)

    return launch_agent


def _assumed_rank() -> list[int]:
    """Return the script's rank, world size, ranks per pod and pid, or an empty list once it is known to be a rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return []
    return [int(each) for each in os.environ.get(constants.ASSUMED_RANK_ENV, "").split()]


def _request_per_pod_relaunch(reason: str) -> None:
    from trainer_sidecar.protocol.pod import RelaunchMode, RelaunchRequest
    from trainer_sidecar.supervisor import messages

    relaunch = RelaunchRequest(RelaunchMode.PER_POD, f"{reason}, so it runs once in each pod from now on.")
    messages.send_and_wait(os.environ[constants.SUPERVISOR_SOCKET_ENV], relaunch)
