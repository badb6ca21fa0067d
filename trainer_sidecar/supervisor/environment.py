"""The environment variables of commands and ranks. Pure."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from trainer_sidecar.protocol import places
from trainer_sidecar.protocol.pod import Attempt, Orders
from trainer_sidecar.protocol.wire import encode
from trainer_sidecar.supervisor.layout import Layout

# For a command that runs ahead of its attempt. They are odd, so that `reopen` can tell them from the user's own.
_NO_ATTEMPT = Attempt(number=0, master_addr="127.0.0.86", master_port=29586)
_PLACE = ("RANK", "PET_NODE_RANK", "WORLD_SIZE", "PET_NNODES")
# The job overrides these, whatever a launcher was given.
_OWN_FLAGS = re.compile(r"--(node[-_]rank|nnodes|machine[-_]rank|num[-_]machines)[= ]+\S+")


def with_library(env: Mapping[str, str], layout: Layout) -> dict[str, str]:
    ours = [str(layout.hooks), str(layout.library)]
    theirs = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry and entry not in ours]
    return {
        **env,
        "PYTHONPATH": os.pathsep.join(ours + theirs),
        places.SUPERVISOR_SOCKET_ENV: str(layout.supervisor_socket),
    }


def with_shims(env: Mapping[str, str], layout: Layout) -> dict[str, str]:
    """For a command that may call torchrun after it has replaced PYTHONPATH."""
    path = os.pathsep.join([str(layout.hooks / "bin"), env.get("PATH", os.defpath)])
    return {**with_library(env, layout), "PATH": path}


def common_to_ranks(env: Mapping[str, str], layout: Layout, nproc: int) -> dict[str, str]:
    """Return what is the same for every rank and attempt, and so the fork server's environment."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1"}
    if nproc > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    common = {**defaults, **with_library(env, layout)}
    for name in (places.HANDOFF_ENV, places.PULSE_ENV, places.PULSE_TAKEN_ENV):  # the caller of torchrun had these
        common.pop(name, None)
    return common


def of_rank(orders: Orders, local_rank: int, nproc: int, role: str, layout: Layout) -> dict[str, str]:
    """Return what torchrun would add for one rank, and what the callback needs."""
    attempt = orders.attempt or _NO_ATTEMPT
    rank, world_size = orders.node_rank * nproc + local_rank, orders.nodes * nproc
    values = {
        **of_attempt(orders),
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": orders.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": role,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": nproc,
        "GROUP_WORLD_SIZE": orders.nodes,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RESTART_COUNT": attempt.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": attempt.number,  # there may always be one more
        "TORCHELASTIC_RUN_ID": orders.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": not orders.own_store,
        places.STORE_PORT_ENV: "none" if orders.own_store else attempt.master_port,
        "TORCHELASTIC_ERROR_FILE": layout.runtime / f"error-{local_rank}.json",
    }
    return {name: str(value) for name, value in values.items()}


def visible_gpus(env: Mapping[str, str]) -> list[str] | None:
    chosen = env.get("CUDA_VISIBLE_DEVICES")
    return None if chosen is None else [each.strip() for each in chosen.split(",")]


def of_virtual_local_rank(env: Mapping[str, str], local_rank: int) -> dict[str, str]:
    gpus = visible_gpus(env)
    return {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": gpus[local_rank] if gpus else str(local_rank)}


def of_command(orders: Orders, nproc: int) -> dict[str, str]:
    """Return what a command that runs once per pod is given. As in Kubeflow, its RANK is the pod's."""
    attempt = orders.attempt or _NO_ATTEMPT
    values = {
        **of_attempt(orders),
        "RANK": orders.node_rank,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": orders.nodes,
        "PET_NNODES": orders.nodes,
        "PET_NPROC_PER_NODE": nproc,
        "PET_NODE_RANK": orders.node_rank,
        "PET_MASTER_ADDR": attempt.master_addr,
        "PET_MASTER_PORT": attempt.master_port,
    }
    return {name: str(value) for name, value in values.items()}


def of_attempt(orders: Orders) -> dict[str, str]:
    attempt, checkpointing = orders.attempt or _NO_ATTEMPT, orders.checkpointing
    values: dict[str, object] = {
        "MASTER_ADDR": attempt.master_addr,
        "MASTER_PORT": attempt.master_port,
        places.ATTEMPT_ENV: attempt.number,
        places.JOB_ENV: orders.job,
        places.JOB_UID_ENV: orders.run_id,
        places.STAGE_ENV: orders.stages_done + 1,
        places.STOP_SIGNAL_ENV: orders.stop_signal,
    }
    if checkpointing.path:
        seconds = checkpointing.interval_seconds
        values[places.CHECKPOINT_PATH_ENV] = checkpointing.path
        values[places.CHECKPOINT_INTERVAL_ENV] = "auto" if seconds is None else f"{seconds:f}s"
        values[places.CHECKPOINT_KEEP_ENV] = checkpointing.keep
    if orders.hang_seconds:
        values[places.HANG_SECONDS_ENV] = orders.hang_seconds
    if orders.report_seconds:
        values[places.REPORT_SECONDS_ENV] = orders.report_seconds
    if orders.snapshots:  # also for a script that names a folder of its own
        values[places.SNAPSHOTS_ENV] = encode(orders.snapshots).decode().rstrip()
    return {name: str(value) for name, value in values.items()}


def is_ours(name: str) -> bool:
    """Say whether `of_command` may have set a variable."""
    return name.startswith(("RTJ_", "PET_", "MASTER_")) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def expand(text: str, values: Mapping[str, str]) -> str:
    """Fill in `$(RANK)` and its like. The kubelet leaves them alone, since the pod does not declare them."""
    return re.sub(r"\$\((\w+)\)", lambda match: values.get(match[1], match[0]), text)


def additions(env: Mapping[str, str], values: Mapping[str, str]) -> dict[str, str]:
    """Return `values`, and those variables of `env` that refer to them, filled in."""
    return {**{name: filled for name, text in env.items() if (filled := expand(text, values)) != text}, **values}


def outdated(texts: Iterable[str], used: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the pod's index and count where they have changed, if a command's words or variables refer to them."""
    changed = [name for name in _PLACE if used[name] != now[name]]
    text = _OWN_FLAGS.sub("", " ".join(texts)) if changed else ""
    return [name for name in changed if re.search(rf"\$[({{]?{name}\b", text)]


def reopen(text: str, label: str, values: Mapping[str, str]) -> str:
    """Turn the store's address in `values`, as a command baked it into an argument or a variable, back into references.

    The command outlives that store. `label` is the variable's name, or the argument before this one.
    """
    address, port = re.escape(values["MASTER_ADDR"]), values["MASTER_PORT"]
    text = re.sub(rf"(?<![\w.]){address}(?![\w.])", "$(MASTER_ADDR)", text)
    text = re.sub(rf"(?i)(\$\(MASTER_ADDR\)\]?:|port=){port}\b", r"\1$(MASTER_PORT)", text)
    return "$(MASTER_PORT)" if text == port and label.lower().endswith("port") else text
