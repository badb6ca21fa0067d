"""A save that is written while training goes on. Its threads meet on the store, since a collective can't be left."""

from __future__ import annotations

import contextlib
import hmac
import os
import threading
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer_sidecar import cgroup
from trainer_sidecar.checkpoint import parcels
from trainer_sidecar.checkpoint.errors import SaveError, describe
from trainer_sidecar.checkpoint.saving import Save, Written
from trainer_sidecar.distributed.control_group import ControlGroup

_SHARE_OF_SPARE = 0.5
_LOOK_SECONDS = 0.02
_LONGEST_LOOK_SECONDS = 1.0
_SIGNATURE_BYTES = 32

Outcome = Path | SaveError | None  # None if it was called off


class BackgroundSave:
    """Creating one, and `settle`, are collective calls. On rank 0, the thread calls `on_end` with its CPU seconds."""

    def __init__(self, control_group: ControlGroup, save: Save, on_end: Callable[[Outcome, float], None]) -> None:
        self._control_group, self._store, self._save, self._on_end = control_group, control_group.store, save, on_end
        self._key = control_group.gather_broadcast(
            lambda: None, lambda _: os.urandom(_SIGNATURE_BYTES)
        )  # anyone can write to a store
        self.began = time.monotonic()
        self._prefix = f"save/{save.path.name}"
        self._all_have_reported = threading.Event()
        self._is_called_off = False
        self._outcome: Outcome = None
        self._report: Written | str | None = None
        if not self._stage():
            self._report = self._write()
        self._thread = threading.Thread(target=self._run, name="rtj-save", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def settle(self, call_off: bool) -> Outcome:
        if call_off:
            self._call_off()

        def conclude(_: object) -> Outcome:
            self._all_have_reported.set()
            self._thread.join()
            return self._outcome

        if self._control_group.rank:
            self._thread.join()
        outcome = self._control_group.gather_broadcast(lambda: None, conclude)
        if not isinstance(outcome, Path):
            self._save.remove_strays()
        return outcome

    def leave(self, patience_seconds: float) -> None:
        """For a rank that exits without the others."""
        self._thread.join(patience_seconds)
        self._call_off()
        self._all_have_reported.set()
        self._thread.join(1.0)

    def _call_off(self) -> None:
        self._is_called_off = True
        self._save.call_off()

    def _stage(self) -> bool:
        neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
        allowance = _SHARE_OF_SPARE * cgroup.spare_bytes() / (int(neighbours) if neighbours.isdecimal() else 1)
        try:
            return self._save.stage(int(allowance))
        except (MemoryError, RuntimeError):
            return False

    def _write(self) -> Written | str:
        try:
            return self._save.write()
        except Exception as error:
            return f"{describe(error)} (on rank {self._control_group.rank})"

    def _run(self) -> None:
        report = self._report or self._write()
        if self._control_group.rank:
            content = zlib.compress(parcels.wrap(report), 1)
            with contextlib.suppress(Exception):  # rank 0 will miss it
                self._store.set(f"{self._prefix}/{self._control_group.rank}", self._sign(content) + content)
                self._store.add(self._prefix, 1)
            return
        try:
            reports: list[Any] = [report, *self._gather()]
            if problem := next((each for each in reports if isinstance(each, str)), None):
                raise SaveError(problem)
            self._save.commit(reports)
            self._outcome = self._save.path
        except Exception as error:
            self._save.discard()
            self._outcome = None if self._is_called_off else SaveError(describe(error))
        self._on_end(self._outcome, time.thread_time())

    def _gather(self) -> list[Any]:
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self._control_group.size)]
        if not keys:
            return []
        began, is_last_look = time.monotonic(), False
        while self._store.add(self._prefix, 0) < len(keys):
            if is_last_look:
                raise SaveError("a rank could not report its files")
            pause = min(_LOOK_SECONDS + (time.monotonic() - began) / 20, _LONGEST_LOOK_SECONDS)
            is_last_look = self._all_have_reported.wait(pause)
        reports = []
        for key in keys:
            signed = self._store.get(key)
            self._store.delete_key(key)
            content = signed[_SIGNATURE_BYTES:]
            if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], self._sign(content)):
                raise SaveError("a rank's report was changed in the store")
            reports.append(parcels.unwrap(parcels.inflate(content)))
        self._store.delete_key(self._prefix)
        return reports

    def _sign(self, content: bytes) -> bytes:
        return hmac.digest(self._key, content, "sha256")
