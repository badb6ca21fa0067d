"""The environment variables of commands and ranks, and the paths on the volume that is shared with the sidecar.

Ranks get the variables that torchrun would set, and rtj's own. Users may refer to them in arguments and variables as
`$(RANK)`. The kubelet leaves such a reference alone, since the pod does not declare the variable, and `expand` fills it
in at each start. So a pod need not be replaced when a value changes. Nothing here does I/O.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState
from trainer_sidecar.protocol.wire import encode


@dataclass(frozen=True)
class VolumeLayout:
    """Where things are on the volume that the supervisor shares with the sidecar."""

    library: Path  # holds the trainer_sidecar package

    @property
    def bootstrap(self) -> Path:
        return self.library / "trainer_sidecar/supervisor/bootstrap"

    @property
    def sidecar_socket(self) -> Path:
        return self.library.parent / constants.SIDECAR_SOCKET

    @property
    def runtime(self) -> Path:
        return self.library.parent / "run"

    @property
    def supervisor_socket(self) -> Path:
        return self.runtime / "supervisor.sock"

    @property
    def mpi_directory(self) -> Path:
        return self.runtime / "mpi/directory.json"


# Placeholders for a command that runs ahead of its attempt. The values are unusual, so that `restore_store_references`
# does not mistake the user's own for them.
_NO_ATTEMPT = DesiredAttempt(number=0, master_addr="127.0.0.86", master_port=29586)
_RANK_AND_SIZE = ("RANK", "PET_NODE_RANK", "WORLD_SIZE", "PET_NNODES")
# The job's own rank and size replace these flags of a launcher, so it does no harm if their values are outdated.
_OVERRIDDEN_FLAGS = re.compile(r"--(node[-_]rank|nnodes|machine[-_]rank|num[-_]machines)[= ]+\S+")


def with_library(env: Mapping[str, str], layout: VolumeLayout) -> dict[str, str]:
    """Put rtj's sitecustomize and `trainer_sidecar` first on PYTHONPATH, and add the supervisor's socket."""
    ours = [str(layout.bootstrap / "pythonpath"), str(layout.library)]
    theirs = [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry and entry not in ours]
    return {
        **env,
        "PYTHONPATH": os.pathsep.join(ours + theirs),
        constants.SUPERVISOR_SOCKET_ENV: str(layout.supervisor_socket),
    }


def with_torchrun_shim(env: Mapping[str, str], layout: VolumeLayout) -> dict[str, str]:
    """Also put `bootstrap/bin/torchrun` on PATH, for a command that replaces PYTHONPATH before it calls torchrun."""
    path = os.pathsep.join([str(layout.bootstrap / "bin"), env.get("PATH", os.defpath)])
    return {**with_library(env, layout), "PATH": path}


def common_to_ranks(env: Mapping[str, str], layout: VolumeLayout, nproc: int) -> dict[str, str]:
    """Return the variables that are the same for every rank and attempt. The fork server runs with these."""
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "PYTHONUNBUFFERED": "1"}
    if nproc > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    common = {**defaults, **with_library(env, layout)}
    # These were meant for the process that called torchrun.
    for name in (constants.HANDOFF_ENV, constants.TELEMETRY_FILE_ENV, constants.TELEMETRY_FILE_TAKEN_ENV):
        common.pop(name, None)
    return common


def rank_variables(
    desired: DesiredPodState, local_rank: int, nproc: int, role: str, layout: VolumeLayout
) -> dict[str, str]:
    """Return what torchrun would set for one rank, beyond `attempt_variables`."""
    attempt = desired.attempt or _NO_ATTEMPT
    rank, world_size = desired.node_rank * nproc + local_rank, desired.nodes * nproc
    values = {
        "RANK": rank,
        "LOCAL_RANK": local_rank,
        "GROUP_RANK": desired.node_rank,
        "ROLE_RANK": rank,
        "ROLE_NAME": role,
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": nproc,
        "GROUP_WORLD_SIZE": desired.nodes,
        "ROLE_WORLD_SIZE": world_size,
        "TORCHELASTIC_RESTART_COUNT": attempt.number - 1,
        "TORCHELASTIC_MAX_RESTARTS": attempt.number,  # there may always be one more
        "TORCHELASTIC_RUN_ID": desired.run_id,
        "TORCHELASTIC_USE_AGENT_STORE": not desired.own_store,
        constants.STORE_PORT_ENV: "none" if desired.own_store else attempt.master_port,
        "TORCHELASTIC_ERROR_FILE": layout.runtime / f"error-{local_rank}.json",
    }
    return {name: str(value) for name, value in values.items()}


def visible_gpus(env: Mapping[str, str]) -> list[str] | None:
    chosen = env.get("CUDA_VISIBLE_DEVICES")
    return None if chosen is None else [each.strip() for each in chosen.split(",")]


def virtual_local_rank_variables(env: Mapping[str, str], local_rank: int) -> dict[str, str]:
    gpus = visible_gpus(env)
    return {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": gpus[local_rank] if gpus else str(local_rank)}


def command_variables(desired: DesiredPodState, nproc: int) -> dict[str, str]:
    """Return the variables of a command that runs once per pod. As in Kubeflow, its RANK is the node rank."""
    attempt = desired.attempt or _NO_ATTEMPT
    values = {
        **attempt_variables(desired),
        "RANK": desired.node_rank,
        "LOCAL_RANK": 0,
        "WORLD_SIZE": desired.nodes,
        "PET_NNODES": desired.nodes,
        "PET_NPROC_PER_NODE": nproc,
        "PET_NODE_RANK": desired.node_rank,
        "PET_MASTER_ADDR": attempt.master_addr,
        "PET_MASTER_PORT": attempt.master_port,
    }
    return {name: str(value) for name, value in values.items()}


def attempt_variables(desired: DesiredPodState) -> dict[str, str]:
    """Return the store's address and the job's settings, which every process of an attempt gets."""
    attempt, checkpointing = desired.attempt or _NO_ATTEMPT, desired.checkpointing
    values: dict[str, object] = {
        "MASTER_ADDR": attempt.master_addr,
        "MASTER_PORT": attempt.master_port,
        constants.ATTEMPT_ENV: attempt.number,
        constants.JOB_ENV: desired.job,
        constants.JOB_UID_ENV: desired.run_id,
        constants.STAGE_ENV: desired.stages_done + 1,
        constants.STOP_SIGNAL_ENV: desired.stop_signal,
    }
    if checkpointing.path:
        seconds = checkpointing.interval_seconds
        values[constants.CHECKPOINT_PATH_ENV] = checkpointing.path
        values[constants.CHECKPOINT_INTERVAL_ENV] = "auto" if seconds is None else f"{seconds:f}s"
        values[constants.CHECKPOINT_KEEP_ENV] = checkpointing.keep
    if desired.hang_seconds:
        values[constants.HANG_SECONDS_ENV] = desired.hang_seconds
    if desired.report_seconds:
        values[constants.REPORT_SECONDS_ENV] = desired.report_seconds
    if desired.snapshots:  # even without a checkpoint path, since the script may name a folder itself
        values[constants.SNAPSHOTS_ENV] = encode(desired.snapshots).decode().rstrip()
    return {name: str(value) for name, value in values.items()}


def is_set_by_rtj(name: str) -> bool:
    """Return whether `command_variables` may have set a variable."""
    return name.startswith(("RTJ_", "PET_", "MASTER_")) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE")


def expand(text: str, values: Mapping[str, str]) -> str:
    """Fill in references such as `$(RANK)`. Those that are not in `values` stay as they are."""
    return re.sub(r"\$\((\w+)\)", lambda match: values.get(match[1], match[0]), text)


def with_references(env: Mapping[str, str], values: Mapping[str, str]) -> dict[str, str]:
    """Return `values`, and those variables of `env` that refer to them, filled in."""
    return {**{name: filled for name, text in env.items() if (filled := expand(text, values)) != text}, **values}


def outdated_references(texts: Iterable[str], used: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the variables for node rank and size that differ between `used` and `now`, if `texts` refer to them."""
    changed = [name for name in _RANK_AND_SIZE if used[name] != now[name]]
    text = _OVERRIDDEN_FLAGS.sub("", " ".join(texts)) if changed else ""
    return [name for name in changed if re.search(rf"\$[({{]?{name}\b", text)]


def restore_store_references(text: str, label: str, values: Mapping[str, str]) -> str:
    """Replace the store's address and port in `text` with `$(MASTER_ADDR)` and `$(MASTER_PORT)`.

    A shell has filled them in from `values`, but its command outlives that attempt's store. `text` is an argument or a
    variable's value, and `label` is the argument before it or the variable's name.
    """
    address, port = re.escape(values["MASTER_ADDR"]), values["MASTER_PORT"]
    text = re.sub(rf"(?<![\w.]){address}(?![\w.])", "$(MASTER_ADDR)", text)
    text = re.sub(rf"(?i)(\$\(MASTER_ADDR\)\]?:|port=){port}\b", r"\1$(MASTER_PORT)", text)
    return "$(MASTER_PORT)" if text == port and label.lower().endswith("port") else text
