"""Keeping DataLoader workers alive through the stop signal."""

from __future__ import annotations

import multiprocessing
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

_THREAD_NAME = "rtj-shield"


class Shield:
    """Keeps the stop signal from killing DataLoader workers, whose death would fail the rank before it has saved.

    torchrun and Slurm send it to every process of a rank. Until `close`, this covers the forked workers of any loader.
    """

    def __init__(self, number: signal.Signals) -> None:
        self.number = number
        self._is_up = True
        multiprocessing.util.register_after_fork(self, Shield._after_fork)

    def close(self) -> None:
        self._is_up = False

    def _after_fork(self) -> None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if self._is_up and getattr(target, "__name__", "") == "_worker_loop":
            _shield(self.number)


@dataclass(frozen=True)
class ShieldingInit:
    """A `worker_init_fn` that does the same for workers that are spawned."""

    number: signal.Signals
    then: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        _shield(self.number)
        if self.then:
            self.then(worker_id)


def _shield(number: signal.Signals) -> None:
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        return
    parent = multiprocessing.parent_process()

    def obey_only_the_rank() -> None:
        while True:
            sender = signal.sigwaitinfo({number}).si_pid
            if number == signal.SIGTERM and parent and sender == parent.pid:  # how a loader ends a stuck worker
                os._exit(0)

    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        threading.Thread(target=obey_only_the_rank, name=_THREAD_NAME, daemon=True).start()
