"""Keeping DataLoader workers alive through the stop signal.

The random state of DataLoader workers: they send it along with their batches, and a resumed loader's start from it.

So workers draw exactly what they draw in a loop without rtj, whatever the script seeds them with.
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

_THREAD_NAME = "rtj-shield"


class WorkerSignalBlocker:
    """Keeps the stop signal from killing DataLoader workers, whose death would fail the rank before it has saved.

    torchrun and Slurm send it to every process of a rank. Until `close`, this covers the forked workers of any loader.
    """

    def __init__(self, number: signal.Signals) -> None:
        self.number = number
        self._is_up = True
        multiprocessing.util.register_after_fork(self, WorkerSignalBlocker._after_fork)

    def close(self) -> None:
        self._is_up = False

    def _after_fork(self) -> None:
        target = getattr(multiprocessing.current_process(), "_target", None)
        if self._is_up and getattr(target, "__name__", "") == "_worker_loop":
            _block_signal(self.number)


@dataclass(frozen=True)
class _BlockSignalInit:
    """A `worker_init_fn` that does the same for workers that are spawned."""

    number: signal.Signals
    then: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        _block_signal(self.number)
        if self.then:
            self.then(worker_id)


def _block_signal(number: signal.Signals) -> None:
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


WorkerState = dict[str, Any]
WorkerStates = dict[int, WorkerState]  # by the worker's id

_listeners: weakref.WeakValueDictionary[bytes, LoaderWorkers] = weakref.WeakValueDictionary()


class Padding:
    """In place of indices: the worker loads nothing. Workers take turns, and this passes one's turn on."""


class _End:
    """In place of a batch: the worker's stream has ended."""


class LoaderWorkers:
    """Those of one loader, which this changes until `close`. Without `each_batch`, only persistent ones report."""

    def __init__(self, loader: Any, stop_signal: signal.Signals, each_batch: bool) -> None:
        self.loader = loader
        self.latest: WorkerStates = {}
        self._original = {name: vars(loader)[name] for name in ("worker_init_fn", "in_order") if name in vars(loader)}
        self._init = _BlockSignalInit(stop_signal, loader.worker_init_fn)
        self._reports = each_batch or loader.persistent_workers
        self._token = b""
        self._arrived: dict[int, collections.deque[WorkerState]] = {}
        self.stop()

    @property
    def are_running(self) -> bool:
        return self.loader._iterator is not None

    def prepare(self, states: Mapping[int, WorkerState]) -> None:
        """Call this before an epoch is opened. Any workers that start then will start from `states`."""
        if self.are_running:
            return
        loader = self.loader
        _listeners.pop(self._token, None)
        self._token, self.latest = os.urandom(8), dict(states)
        _listeners[self._token] = self
        ahead = loader.prefetch_factor + 4  # the loop and a wrapper hold batches too
        self._arrived = {worker: collections.deque(maxlen=ahead) for worker in range(loader.num_workers)}
        init = _Init(self._init, self._token, dict(states), loader.persistent_workers) if self._reports else self._init
        vars(loader).update(worker_init_fn=init, in_order=True)  # its __setattr__ refuses some names

    @contextlib.contextmanager
    def starting_late(self) -> Iterator[None]:
        """Start persistent workers in an epoch after the first. It must be opened as if they were running.

        Only as they start does a loader draw their seed, and ask its sampler for a second iterator.
        """
        attributes = vars(self.loader)
        name = "sampler" if self.loader.batch_sampler is None else "batch_sampler"
        own = {"generator": attributes["generator"], name: attributes[name]}
        attributes["generator"] = torch.Generator().manual_seed(rng.derive_seed(rng.capture()["torch"]))
        if not isinstance(self.loader.dataset, IterableDataset):
            attributes[name] = _AskedOnceLess(own[name])
        try:
            yield
        finally:
            attributes.update(own)

    def after_batch(self, number: int) -> WorkerStates:
        """Call this for each batch, in order: the state in which it left its worker."""
        worker = number % self.loader.num_workers
        return {worker: self._arrived[worker].popleft()} if self._arrived[worker] else {}

    def stop(self) -> None:
        drop_iterator(self.loader)

    def close(self) -> None:
        self.stop()
        vars(self.loader).update(self._original)

    def hear(self, worker: int, state: WorkerState) -> None:
        self.latest[worker] = state
        self._arrived[worker].append(state)


class _AskedOnceLess:
    def __init__(self, sampler: Any) -> None:
        self._sampler, self._was_asked = sampler, False

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_sampler"), name)

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        was_asked, self._was_asked = self._was_asked, True
        return iter(self._sampler if was_asked else ())


@dataclass(frozen=True)
class _Report:
    """Hands the state over as the rank unpickles it, and arrives as the bare content, so no wrapper sees it."""

    token: bytes
    worker: int
    state: WorkerState
    content: Any

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        return _arrive, (self.token, self.worker, self.state, self.content)


def _arrive(token: bytes, worker: int, state: WorkerState, content: Any) -> Any:
    if listener := _listeners.get(token):
        listener.hear(worker, state)
    return torch_worker._IterableDatasetStopIteration(worker) if content is _End else content


@dataclass(frozen=True)
class _Init:
    """A `worker_init_fn`."""

    first: Callable[[int], None]
    token: bytes
    states: WorkerStates
    is_persistent: bool

    def __call__(self, worker: int) -> None:
        if state := self.states.get(worker):
            object.__setattr__(get_worker_info(), "seed", state["seed"])
        self.first(worker)
        _Reporting(self.token, state, self.is_persistent).install()


class _Reporting:
    """In a worker. torch has no hook around a fetch, so this replaces two of its names, in this process alone."""

    def __init__(self, token: bytes, state: WorkerState | None, is_persistent: bool) -> None:
        self._token = token
        self._state = state
        self._info = cast(Any, get_worker_info())
        self._attributes = AttributeTracker(parts_of(self._info.dataset) if is_persistent else {})
        self._own: AttributeGenerators | None = None
        self._has_reported = False

    def install(self) -> None:
        create = _DatasetKind.create_fetcher

        def create_fetcher(kind: int, dataset: Any, auto_collation: bool, collate: Any, *others: Any) -> Any:
            if dataset is self._info.dataset and self._own is None:
                self._start(collate)
            fetcher: Any = create(kind, dataset, auto_collation, collate, *others)  # type: ignore[no-untyped-call]
            if dataset is self._info.dataset and not isinstance(dataset, IterableDataset):
                fetch = fetcher.fetch
                fetcher.fetch = lambda indices: () if indices is Padding else self._report(fetch(indices))
            return fetcher

        setattr(_DatasetKind, "create_fetcher", staticmethod(create_fetcher))  # noqa: B010
        if isinstance(self._info.dataset, IterableDataset):  # it is replayed, so only the epoch's end matters
            vars(torch_worker)["_IterableDatasetStopIteration"] = lambda _: self._report(_End)

    def _start(self, collate: Any) -> None:
        self._own = AttributeGenerators((self._info.dataset, collate))
        if self._state:
            rng.restore_global(self._state["global"])
            self._own.restore(self._state["own"])
            self._attributes.apply(self._state["attributes"])

    def _report(self, content: Any) -> _Report:
        assert self._own is not None
        if not self._has_reported:
            self._has_reported = True
            self._own.rescan()
        attributes = self._attributes.numbers_set_by_epoch()  # the rank's later calls never reach a persistent worker
        if isinstance(self._info.dataset, IterableDataset):
            attributes |= self._attributes.changes()
        state = {"global": rng.capture_global(), "own": self._own.capture(), "attributes": attributes}
        return _Report(self._token, self._info.id, {**state, "seed": self._info.seed}, content)
