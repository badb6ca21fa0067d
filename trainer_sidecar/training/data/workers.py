"""Keeps DataLoader workers alive through the stop signal, and saves and restores their random state.

Each worker sends its state along with each batch, and the workers of a resumed loader start from the state of their
last batch that was trained on. So workers draw exactly what they would without rtj, however the script seeds them.

torch has no public hook around a worker's fetch, so `_StateSender` replaces two private names, in the worker alone.
"""

from __future__ import annotations

import collections
import contextlib
import multiprocessing
import multiprocessing.util
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch.utils.data import IterableDataset, _DatasetKind, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from trainer_sidecar.training import rng
from trainer_sidecar.training.data.introspection import AttributeGenerators, AttributeTracker, drop_iterator, parts_of

_THREAD_NAME = "rtj-stop-signal"

WorkerState = dict[str, Any]
WorkerStates = dict[int, WorkerState]  # by the worker's id

_receivers: weakref.WeakValueDictionary[bytes, LoaderWorkers] = weakref.WeakValueDictionary()
"""By the token that their workers send along."""


class WorkerSignalBlocker:
    """Blocks the stop signal in the forked workers of any DataLoader, until `close`.

    torchrun and Slurm send that signal to every process of a rank, and a dead worker would fail the rank before it
    saves.
    """

    def __init__(self, number: signal.Signals) -> None:
        self.number = number
        self._is_active = True
        multiprocessing.util.register_after_fork(self, WorkerSignalBlocker._after_fork)

    def close(self) -> None:
        self._is_active = False

    def _after_fork(self) -> None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if self._is_active and getattr(target, "__name__", "") == "_worker_loop":
            _block_signal(self.number)


@dataclass(frozen=True)
class _BlockSignalInit:
    """A `worker_init_fn` that blocks the stop signal, which also covers spawned workers, and then calls `then`."""

    number: signal.Signals
    then: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        _block_signal(self.number)
        if self.then:
            self.then(worker_id)


def _block_signal(number: signal.Signals) -> None:
    """Make this worker ignore the signal, except for a SIGTERM from its own rank."""
    if any(thread.name == _THREAD_NAME for thread in threading.enumerate()):
        return
    parent = multiprocessing.parent_process()

    def wait_for_signals() -> None:
        while True:
            sender = signal.sigwaitinfo({number}).si_pid
            if number == signal.SIGTERM and parent and sender == parent.pid:  # how a loader ends a stuck worker
                os._exit(0)

    if hasattr(signal, "sigwaitinfo"):  # not on macOS
        signal.pthread_sigmask(signal.SIG_BLOCK, {number})
        threading.Thread(target=wait_for_signals, name=_THREAD_NAME, daemon=True).start()


class Padding:
    """Sent to a worker in place of indices. The worker loads nothing, so the next batch goes to the next worker."""


class _EndOfStream:
    """Sent by a worker in place of a batch, once its stream has ended."""


class LoaderWorkers:
    """Collects the states of one loader's workers, and starts new workers from saved states.

    It changes the loader's `worker_init_fn` and `in_order` until `close`. Without `each_batch` the epoch is replayed on
    resuming, so only persistent workers send their state.
    """

    def __init__(self, loader: Any, stop_signal: signal.Signals, each_batch: bool) -> None:
        self.loader = loader
        self.latest: WorkerStates = {}
        self._original = {name: vars(loader)[name] for name in ("worker_init_fn", "in_order") if name in vars(loader)}
        self._init = _BlockSignalInit(stop_signal, loader.worker_init_fn)
        self._sends_state = each_batch or loader.persistent_workers
        self._token = b""
        self._received: dict[int, collections.deque[WorkerState]] = {}
        self.stop()

    @property
    def are_running(self) -> bool:
        return self.loader._iterator is not None

    def prepare(self, states: Mapping[int, WorkerState]) -> None:
        """Call this before opening an epoch. Workers that start with it will start from `states`."""
        if self.are_running:
            return
        loader = self.loader
        _receivers.pop(self._token, None)
        self._token, self.latest = os.urandom(8), dict(states)
        _receivers[self._token] = self
        ahead = loader.prefetch_factor + 4  # the loop and a wrapper may hold some batches too
        self._received = {worker: collections.deque(maxlen=ahead) for worker in range(loader.num_workers)}
        init: Callable[[int], None] = self._init
        if self._sends_state:
            init = _RestoringInit(self._init, self._token, dict(states), loader.persistent_workers)
        vars(loader).update(worker_init_fn=init, in_order=True)  # its __setattr__ refuses some names

    @contextlib.contextmanager
    def starting_late(self) -> Iterator[None]:
        """Open an epoch after the first as if its persistent workers were already running, although they start now.

        When a loader starts its workers it also draws their seed and creates an extra iterator of its sampler. An
        undisturbed run does neither in this epoch, so both are kept away from the script's generator and sampler.
        """
        attributes = vars(self.loader)
        name = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        own = {"generator": attributes["generator"], name: attributes[name]}
        attributes["generator"] = torch.Generator().manual_seed(rng.derive_seed(rng.capture()["torch"]))
        if not isinstance(self.loader.dataset, IterableDataset):
            attributes[name] = _EmptyAtFirst(own[name])
        try:
            yield
        finally:
            attributes.update(own)

    def after_batch(self, number: int) -> WorkerStates:
        """Return the state of the worker that loaded batch `number`, just after it. Call it for each batch in order."""
        worker = number % self.loader.num_workers
        return {worker: self._received[worker].popleft()} if self._received[worker] else {}

    def stop(self) -> None:
        drop_iterator(self.loader)

    def close(self) -> None:
        self.stop()
        vars(self.loader).update(self._original)

    def receive(self, worker: int, state: WorkerState) -> None:
        self.latest[worker] = state
        self._received[worker].append(state)


class _EmptyAtFirst:
    """Wraps a sampler, and answers the first `iter` without calling it."""

    def __init__(self, sampler: Any) -> None:
        self._sampler, self._was_iterated = sampler, False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        was_iterated, self._was_iterated = self._was_iterated, True
        return iter(self._sampler if was_iterated else ())


@dataclass(frozen=True)
class _BatchWithState:
    """Delivers `state` as the rank unpickles it, and turns into the bare `content`, so that no wrapper sees it."""

    token: bytes
    worker: int
    state: WorkerState
    content: Any

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _unpack_batch, (self.token, self.worker, self.state, self.content)


def _unpack_batch(token: bytes, worker: int, state: WorkerState, content: Any) -> Any:
    if receiver := _receivers.get(token):
        receiver.receive(worker, state)
    return torch_worker._IterableDatasetStopIteration(worker) if content is _EndOfStream else content


@dataclass(frozen=True)
class _RestoringInit:
    """A `worker_init_fn` that restores the worker's seed, calls `first`, and installs a `_StateSender`."""

    first: Callable[[int], None]
    token: bytes
    states: WorkerStates
    is_persistent: bool

    def __call__(self, worker: int) -> None:
        if state := self.states.get(worker):
            object.__setattr__(get_worker_info(), "seed", state["seed"])
        self.first(worker)
        _StateSender(self.token, state, self.is_persistent).install()


class _StateSender:
    """Runs in a worker: restores its state before the first fetch, and attaches its state to each batch."""

    def __init__(self, token: bytes, state: WorkerState | None, is_persistent: bool) -> None:
        self._token = token
        self._state = state
        self._info = cast(Any, get_worker_info())
        self._attributes = AttributeTracker(parts_of(self._info.dataset) if is_persistent else {})
        self._generators: AttributeGenerators | None = None
        self._has_sent = False

    def install(self) -> None:
        create = _DatasetKind.create_fetcher

        def create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate: Any, *others: Any) -> Any:
            if dataset is self._info.dataset and self._generators is None:
                self._start(collate)
            fetcher: Any = create(kind, dataset, auto_collation, collate, *others)  # type: ignore[no-untyped-call]
            if dataset is self._info.dataset and not isinstance(dataset, IterableDataset):
                fetch = fetcher.fetch
                fetcher.fetch = lambda indices: () if indices is Padding else self._attach_state(fetch(indices))
            return fetcher

        setattr(_DatasetKind, "create_fetcher", staticmethod(create_fetcher))  # noqa: B010
        if isinstance(self._info.dataset, IterableDataset):  # a stream is replayed, so only the epoch's end matters
            vars(torch_worker)["_IterableDatasetStopIteration"] = lambda _: self._attach_state(_EndOfStream)

    def _start(self, collate: Any) -> None:
        self._generators = AttributeGenerators((self._info.dataset, collate))
        if self._state:
            rng.restore_global(self._state["global"])
            self._generators.restore(self._state["own"])
            self._attributes.apply(self._state["attributes"])

    def _attach_state(self, content: Any) -> _BatchWithState:
        assert self._generators is not None
        if not self._has_sent:
            self._has_sent = True
            self._generators.rescan()
        # A persistent worker's copy of the dataset keeps the epoch that it was started in, so that is saved too.
        attributes = self._attributes.numbers_set_by_epoch()
        if isinstance(self._info.dataset, IterableDataset):
            attributes |= self._attributes.changes()
        state = {"global": rng.capture_global(), "own": self._generators.capture(), "attributes": attributes}
        return _BatchWithState(self._token, self._info.id, {**state, "seed": self._info.seed}, content)
