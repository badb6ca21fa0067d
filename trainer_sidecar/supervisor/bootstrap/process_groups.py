"""Runs in a rank, and lets its script form process groups as it could without rtj.

The attempt's store belongs to the supervisor, as it does to torchrun's agent. That breaks two things, which are mended
here: torch would host no store on any other port, and a second process group would read the addresses of the first.

It also notices when a script that rtj has assumed to be a rank starts ranks itself, and asks for a relaunch in which
the script runs once per pod.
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


def install() -> None:
    if len((assumed := os.environ.get(constants.ASSUMED_RANK_ENV, "")).split()) == 3:
        os.environ[constants.ASSUMED_RANK_ENV] = f"{assumed} {os.getpid()}"
    world_size = os.environ.get("WORLD_SIZE", "")
    after_import("torch.distributed.distributed_c10d", lambda c10d: _hook_rendezvous(c10d, world_size))
    if constants.SCRIPT_ENV in os.environ:
        after_import("torch.distributed.rendezvous", _allow_own_stores)
    if assumed:
        after_import("torch.multiprocessing", _hook_spawn)
        after_import("torch.distributed.launcher.api", _hook_torchrun)


def _is_supervisors_store(port: object) -> bool:
    return str(port) == os.environ.get(constants.STORE_PORT_ENV)


def _allow_own_stores(module: Any) -> None:
    create, uses_agent_store = module._create_c10d_store, module._torchelastic_use_agent_store

    @functools.wraps(create)
    def create_store(hostname: str, port: int, *more: Any, **options: Any) -> Any:
        module._torchelastic_use_agent_store = uses_agent_store if _is_supervisors_store(port) else lambda: False
        try:
            return create(hostname, port, *more, **options)
        finally:
            module._torchelastic_use_agent_store = uses_agent_store

    module._create_c10d_store = create_store


def _hook_rendezvous(c10d: Any, launched_size: str) -> None:
    original = c10d.rendezvous  # only `init_process_group` calls it by this name

    @functools.wraps(original)
    def rendezvous(url: str, rank: int = -1, world_size: int = -1, **options: Any) -> Iterator[Any]:
        _check_assumed_rank(_given_or_variable(rank, "RANK"), _given_or_variable(world_size, "WORLD_SIZE"))
        store, rank, world_size = next(original(url, rank, world_size, **options))
        if _is_supervisors_store(getattr(store, "port", "")):
            # Counted in the store, since another process may have made the last group.
            count = store.add(f"rtj/groups/{world_size}/{rank}", 1)
            if count > 1 or str(world_size) != launched_size:
                store = c10d.PrefixStore(f"rtj/group-{count}-of-{world_size}", store)
        yield store, rank, world_size

    c10d.rendezvous = rendezvous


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


def _hook_spawn(package: Any) -> None:
    module: Any = sys.modules["torch.multiprocessing.spawn"]
    start = module.start_processes

    @functools.wraps(start)
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *more: Any, **options: Any) -> Any:
        if (assumed := _assumed_rank()) and nprocs == assumed[2] > 1:
            _request_per_pod_relaunch("The script spawns ranks of its own")
        return start(fn, args, nprocs, *more, **options)

    module.start_processes = package.start_processes = start_processes


def _hook_torchrun(launcher_api: ModuleType) -> None:
    launch = launcher_api.launch_agent

    @functools.wraps(launch)
    def launch_agent(*arguments: Any, **options: Any) -> Any:
        if _assumed_rank():
            _request_per_pod_relaunch("The script calls torchrun")
        return launch(*arguments, **options)

    vars(launcher_api)["launch_agent"] = launch_agent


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
