"""Hooks on torch.distributed, for the process groups that a script makes and the timeouts that it gives them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from trainer_sidecar.timing.patching import Function, replace

_WITH_TIMEOUT = ("_new_process_group_helper", "_set_pg_timeout", "set_timeout", "monitored_barrier")


def watch_default_group(c10d: Any, on_group: Callable[[int, int], None]) -> None:
    """`on_group` is given this process's rank, and the group's size."""
    update = c10d._update_default_pg

    @functools.wraps(update)
    def update_and_note(*arguments: Any, **options: Any) -> Any:
        result = update(*arguments, **options)
        with contextlib.suppress(Exception):
            on_group(c10d._world.default_pg.rank(), c10d._world.default_pg.size())
        return result

    c10d._update_default_pg = update_and_note


def watch_timeouts(distributed: Any, on_timeout: Callable[[float], None]) -> None:
    """`on_timeout` is given the seconds of each that is not torch's default."""
    c10d = distributed.distributed_c10d

    def wrap(original: Function) -> Function:
        def call_and_note(*arguments: Any, **options: Any) -> Any:
            with contextlib.suppress(Exception):
                given = inspect.signature(original).bind(*arguments, **options).arguments
                timeout = given.get("timeout")
                # A default is that very object, whereas a script's own may be equal to it.
                if timeout and not ("backend" in given and timeout is c10d._get_default_timeout(given["backend"])):
                    on_timeout(timeout.total_seconds() if isinstance(timeout, timedelta) else float(timeout))
            return original(*arguments, **options)

        return call_and_note

    for name in _WITH_TIMEOUT:
        is_exported = hasattr(c10d, name) and getattr(distributed, name, None) is getattr(c10d, name)
        replace(c10d, name, wrap)
        if is_exported:
            setattr(distributed, name, getattr(c10d, name))
