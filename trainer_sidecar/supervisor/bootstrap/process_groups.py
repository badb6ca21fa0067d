"""In a rank: lets its script form process groups as it would in a pod of its own.

The attempt's store is the supervisor's, as under torchrun. Left to itself, torch would then host no store on any other
port, and a second group would read the addresses of the first. And a command that was started once per rank may turn
out to start ranks itself.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry.import_hooks import after_import


def watch() -> None:
    if len((place := os.environ.get(constants.PLACE_ENV, "")).split()) == 3:
        os.environ[constants.PLACE_ENV] = f"{place} {os.getpid()}"
    world_size = os.environ.get("WORLD_SIZE", "")
    after_import("torch.distributed.distributed_c10d", lambda c10d: _watch_groups(c10d, world_size))
    if constants.SCRIPT_ENV in os.environ:
        after_import("torch.distributed.rendezvous", _allow_own_stores)
    if place:
        after_import("torch.multiprocessing", _watch_spawn)
        after_import("torch.distributed.launcher.api", _watch_torchrun)


def _is_ours(port: object) -> bool:
    return str(port) == os.environ.get(constants.STORE_PORT_ENV)


def _allow_own_stores(module: Any) -> None:
    create, uses_agent_store = module._create_c10d_store, module._torchelastic_use_agent_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *more: Any, **options: Any) -> Any:
        module._torchelastic_use_agent_store = uses_agent_store if _is_ours(port) else lambda: False
        try:
            return create(hostname, port, *more, **options)
        finally:
            module._torchelastic_use_agent_store = uses_agent_store

    module._create_c10d_store = create_store


def _watch_groups(c10d: Any, launched_size: str) -> None:
    meet = c10d.rendezvous  # by this name, only `init_process_group` calls it

    @functools.wraps(meet)
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        _note_joining(_number(rank, "RANK"), _number(world_size, "WORLD_SIZE"))
        store, rank, world_size = next(meet(url, rank, world_size, **options))
        if _is_ours(getattr(store, "port", "")):
            # Counted in the store, since the last group may have been another process's.
            count = store.add(f"rtj/groups/{world_size}/{rank}", 1)
            if count > 1 or str(world_size) != launched_size:
                store = c10d.PrefixStore(f"rtj/group-{count}-of-{world_size}", store)
        yield store, rank, world_size

    c10d.rendezvous = rendezvous


def _number(given: int, variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if given == -1 and text.isdecimal() else given


def _note_joining(rank: int, world_size: int) -> None:
    if not (place := _place()):
        return
    own_rank, own_size, nproc, pid = place
    is_large = world_size >= nproc or os.getppid() == pid  # any other group may be that of a rank's inference engine
    if pid == os.getpid():
        del os.environ[constants.PLACE_ENV]  # it is a rank, whatever it starts from now on
    elif nproc > 1 and world_size > 1 and is_large and (rank, world_size) != (own_rank, own_size):
        _ask_to_run_once("The script starts ranks of its own")


def _watch_spawn(package: Any) -> None:
    module: Any = sys.modules["torch.multiprocessing.spawn"]
    start = module.start_processes

    @functools.wraps(start)
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        if (place := _place()) and nprocs == place[2] > 1:
            _ask_to_run_once("The script spawns ranks of its own")
        return start(fn, args, nprocs, *more, **options)

    module.start_processes = package.start_processes = start_processes


def _watch_torchrun(launcher_api: ModuleType) -> None:
    launch = launcher_api.launch_agent

    @functools.wraps(launch)
    def launch_agent(*arguments: Any, **options: Any) -> Any:
        if _place():
            _ask_to_run_once("The script calls torchrun")
        return launch(*arguments, **options)

    vars(launcher_api)["launch_agent"] = launch_agent


def _place() -> list[int]:
    """Return the script's rank, world size, ranks per pod and pid, or nothing once it is sure to be a rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return []
    return [int(each) for each in os.environ.get(constants.PLACE_ENV, "").split()]


def _ask_to_run_once(reason: str) -> None:
    from trainer_sidecar.protocol.pod import RelaunchMode, RelaunchRequest
    from trainer_sidecar.supervisor import messages

    relaunch = RelaunchRequest(RelaunchMode.PER_POD, f"{reason}, so it runs once in each pod from now on.")
    messages.ask(os.environ[constants.SUPERVISOR_SOCKET_ENV], relaunch)
