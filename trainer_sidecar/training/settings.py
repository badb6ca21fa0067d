"""The settings of a training session, parsed and checked.

The script's keyword arguments win over the job's spec, which the supervisor sends and may change while the job runs.
The spec wins over the environment's variables.
"""

from __future__ import annotations

import math
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.durations import parse_duration
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.rank import SaveSettings
from trainer_sidecar.protocol.wire import decode

Value = TypeVar("Value")

_WORLD_SIZE_VARIABLES = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


@dataclass(frozen=True)
class Settings:
    """A setting `is_fixed` if the script gave it, so that the job's spec does not change it."""

    path: Path | None
    interval_seconds: float | None  # None is `auto`
    keep: int
    stop_signal: signal.Signals
    interval_is_fixed: bool
    keep_is_fixed: bool
    job_signal: signal.Signals | None = None  # the one that the supervisor sends
    snapshots: SnapshotConfig | None = None  # only under a supervisor, which frees their memory
    path_is_fixed: bool = False

    @property
    def stop_signals(self) -> frozenset[signal.Signals]:
        return frozenset((self.stop_signal, self.job_signal or self.stop_signal))

    def updated(self, spec: SaveSettings) -> Settings:
        """These settings, with what the supervisor has sent of the job's spec."""
        if not spec.has_spec:
            return self
        return replace(
            self,
            interval_seconds=self.interval_seconds if self.interval_is_fixed else spec.interval_seconds,
            keep=self.keep if self.keep_is_fixed else max(spec.keep, 1),
        )


def resolve(
    environment: Mapping[str, str],
    path: str | os.PathLike[str] | None = None,
    interval: str | float | timedelta | None = None,
    keep: int | None = None,
    stop_signal: str | int | None = None,
) -> Settings:
    """Combine the script's arguments with `environment`. A `ValueError` names the argument or variable at fault."""

    def choose(parse: Callable[[Any], Value], keyword: str, given: object, variable: str, default: object) -> Value:
        source, value = (keyword, given) if given is not None else (variable, environment.get(variable) or default)
        try:
            return parse(value)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:  # the last is for an unknown ~user
            raise ValueError(f"{source}: {error}") from None

    is_in_job = environment.get(constants.STOP_SIGNAL_ENV) or environment.get(constants.SUPERVISOR_SOCKET_ENV)
    return Settings(
        path=choose(_parse_path, "path", path, constants.CHECKPOINT_PATH_ENV, None),
        interval_seconds=choose(_parse_interval, "interval", interval, constants.CHECKPOINT_INTERVAL_ENV, "auto"),
        keep=choose(_parse_keep, "keep", keep, constants.CHECKPOINT_KEEP_ENV, SaveSettings.keep),
        stop_signal=choose(_parse_signal, "stop_signal", stop_signal, constants.STOP_SIGNAL_ENV, "SIGTERM"),
        interval_is_fixed=interval is not None,
        keep_is_fixed=keep is not None,
        job_signal=choose(_parse_signal, "", None, constants.STOP_SIGNAL_ENV, "SIGTERM") if is_in_job else None,
        snapshots=decode(text, SnapshotConfig) if (text := environment.get(constants.SNAPSHOTS_ENV)) else None,
        path_is_fixed=path is not None and not _is_jobs_own_path(path, environment),
    )


def launched_world_size(environment: Mapping[str, str]) -> int:
    """How many ranks the launcher says that it started."""
    sizes = (environment.get(variable, "") for variable in _WORLD_SIZE_VARIABLES)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def _is_jobs_own_path(path: str | os.PathLike[str], environment: Mapping[str, str]) -> bool:
    return constants.JOB_ENV in environment and os.fspath(path) == environment.get(constants.CHECKPOINT_PATH_ENV)


def _parse_path(value: Any) -> Path | None:
    if value is None:
        return None
    text = os.fspath(value)
    if not text or "://" in text:
        raise ValueError(f"{text!r} is not a folder: give a path on a mounted volume")
    return Path(text).expanduser().absolute()


def _parse_interval(value: Any) -> float | None:
    if value == "auto":
        return None
    if isinstance(value, timedelta):
        value = value.total_seconds()
    seconds = parse_duration(value) if isinstance(value, str) else float(value)
    if isinstance(value, bool) or math.isnan(seconds) or seconds <= 0:
        raise ValueError(f"{value!r} is not a time between saves: give 'auto', or a duration above zero such as 90s")
    return seconds


def _parse_keep(value: Any) -> int:
    if not str(value).isdecimal() or int(value) < 1:
        raise ValueError(f"{value!r} is not a number of checkpoints to keep: give 1 or more")
    return int(value)


def _parse_signal(value: Any) -> signal.Signals:
    try:
        chosen = signal.Signals[value] if isinstance(value, str) else signal.Signals(value)
    except (KeyError, ValueError):
        raise ValueError(f"{value!r} is not a signal: give a name such as SIGTERM or SIGUSR1") from None
    if chosen in (signal.SIGKILL, signal.SIGSTOP):
        raise ValueError(f"{chosen.name} cannot be caught: give a signal such as SIGTERM or SIGUSR1")
    return chosen
