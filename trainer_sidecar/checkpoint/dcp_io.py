"""Writes and reads tensors in the format of torch.distributed.checkpoint (DCP), through a `Storage`.

DCP's planners, writer and reader are driven from here rather than by `dcp.save` and `dcp.load`, whose collectives need
numpy and would add rounds of their own. They reach storage through DCP's file system interface, which
`_StorageFileSystem` implements.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemBase, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.manifest import ChecksummingWriter, FileRecord
from trainer_sidecar.checkpoint.storage import Storage
from trainer_sidecar.errors import SaveError

_BATCH_BYTES = 64 << 20

_PathLike = str | os.PathLike[str]


class _UnclosedStream(io.RawIOBase):
    """Leaves `stream` open when DCP's writer closes it."""

    def __init__(self, stream: ChecksummingWriter) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def write(self, data: Any) -> int:
        return self._stream.write(data)


class _StorageFileSystem(FileSystemBase):
    """Presents one checkpoint's storage to DCP, and appends a record to `records` for each file that DCP writes.

    DCP writes `.metadata.tmp` and renames it. Here that file gets its final name at once, since the manifest is what
    commits.
    """

    def __init__(self, storage: Storage, records: list[FileRecord]) -> None:
        self._storage, self._records = storage, records
        self._open_files: tuple[contextlib.ExitStack, dict[str, ChecksummingWriter]] | None = None

    @contextlib.contextmanager
    def keeping_files_open(self) -> Iterator[None]:
        """Within this block, a file that DCP creates again continues where it ended."""
        with contextlib.ExitStack() as stack:
            self._open_files = stack, {}
            try:
                yield
            finally:
                self._open_files = None

    @contextlib.contextmanager
    def create_stream(self, path: _PathLike, mode: str) -> Generator[Any, None, None]:
        key = Path(path).relative_to(self._storage.path).as_posix().removesuffix(".tmp")
        if "r" in mode:
            with self._storage.open(key) as file:
                yield file
        elif self._open_files is None:
            with manifest.create_file(self._storage, key, self._records) as stream:
                yield stream
        else:
            stack, streams = self._open_files
            if key not in streams:
                streams[key] = stack.enter_context(manifest.create_file(self._storage, key, self._records))
            yield _UnclosedStream(streams[key])

    def init_path(self, path: _PathLike) -> Path:
        return Path(path)

    def concat_path(self, path: _PathLike, suffix: str) -> Path:
        return Path(path, suffix)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: _PathLike) -> bool:
        return True

    def mkdir(self, path: _PathLike) -> None:
        """DCP calls this on every rank, as it plans a save."""
        self._storage.create_root()

    def exists(self, path: _PathLike) -> bool:
        """DCP asks only whether it would overwrite a checkpoint, and no checkpoint is written twice."""
        return False

    def rename(self, path: _PathLike, new_path: _PathLike) -> None:
        """The file already has its final name."""

    def rm_file(self, path: _PathLike) -> None:
        self._storage.delete(Path(path).relative_to(self._storage.path).as_posix())


class _RowMajorPlanner(DefaultSavePlanner):
    """Stores each tensor so that its shape and dtype are enough to read it."""

    staged: dict[Any, torch.Tensor] | None = None  # copies by index, which replace the live tensors
    is_cancelled = False

    def resolve_data(self, write_item: WriteItem) -> Any:
        if self.is_cancelled:
            raise SaveError("the save was cancelled")
        return super().resolve_data(write_item) if self.staged is None else self.staged.pop(write_item.index)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        return object.detach().resolve_conj().resolve_neg().contiguous()


class TensorWriter:
    """One rank's part in writing a checkpoint's tensors. A key that several ranks hold is written once.

    The order is `plan_local`, `plan_global` on rank 0, optionally `stage`, `write`, and `write_metadata` on rank 0.
    A record of each file is appended to `records`.
    """

    def __init__(self, storage: Storage, rank: int, records: list[FileRecord]) -> None:
        self._is_coordinator = rank == 0
        self._planner = _RowMajorPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._file_system = _StorageFileSystem(storage, records)
        # `Storage.create` syncs. Copying ahead waits only for the current GPU, so it would write unfinished copies of
        # tensors that lie on another, as they do in a script that never calls `set_device`.
        self._writer = FileSystemWriter(storage.path, sync_files=False, per_thread_copy_ahead=0)
        self._writer.fs = self._file_system  # type: ignore[assignment]

    def plan_local(self, tensors: dict[str, Any]) -> SavePlan:
        self._planner.set_up_planner(tensors, is_coordinator=self._is_coordinator)
        self._writer.set_up_storage_writer(self._is_coordinator)
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def plan_global(self, plans: list[SavePlan]) -> list[SavePlan]:
        """Turn all ranks' local plans into the plan that each is to `write`."""
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def stage(self, plan: SavePlan, max_bytes: int) -> bool:
        """Copy this rank's tensors to the host so that training can continue. Return False if they are too large."""
        if sum(item.tensor_storage_size() or 0 for item in plan.items) > max_bytes:
            return False
        planner = self._planner
        planner.staged = {item.index: planner.resolve_data(item).to("cpu", copy=True) for item in plan.items}
        planner.state_dict = {}
        return True

    def cancel(self) -> None:
        """Make `write`, in another thread, raise `SaveError` at its next tensor."""
        self._planner.is_cancelled = True

    def write(self, plan: SavePlan) -> list[WriteResult]:
        """Write in batches, since DCP's writer keeps its copy of each tensor from a GPU until it returns."""
        plan, results = self._planner.finish_plan(plan), []
        with self._file_system.keeping_files_open():
            for items in _batches(plan.items):
                results += self._writer.write_data(dataclasses.replace(plan, items=items), self._planner).wait()
        return results

    def write_metadata(self, results: list[list[WriteResult]]) -> None:
        self._writer.finish(self._metadata, results)


def _batches(items: list[WriteItem]) -> list[list[WriteItem]]:
    batches: list[list[WriteItem]] = [[]]
    size = 0
    for item in items:
        size += (length := item.tensor_storage_size() or 0)
        if size > _BATCH_BYTES and batches[-1]:
            batches.append([])
            size = length
        batches[-1].append(item)
    return batches


def read_tensors(storage: Storage, tensors: dict[str, Any]) -> None:
    """Fill each of `tensors`, or this rank's shard of it, from its key in a checkpoint. No other rank is involved."""
    reader = FileSystemReader(storage.path)
    reader.fs = _StorageFileSystem(storage, [])  # type: ignore[assignment]
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, False)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(tensors, metadata)
    with torch.no_grad():
        reader.read_data(planner.create_local_plan(), planner).wait()
