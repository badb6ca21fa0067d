"""Tensors to and from a folder, in the format of torch.distributed.checkpoint.

Its planners, writer and reader are driven from here rather than by its `save` and `load`, whose collectives need numpy
and would add rounds of their own.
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
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.manifest import FileRecord
from trainer_sidecar.errors import SaveError

_BATCH_BYTES = 64 << 20


class _Borrowed(io.RawIOBase):
    """A stream that stays open when torch's writer closes it."""

    def __init__(self, stream: manifest.ChecksummingWriter) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._stream.tell()

    def write(self, data: Any) -> int:
        return self._stream.write(data)


class _SummingFileSystem(FileSystem):
    """Records checksums, and writes `.metadata` under its own name: the manifest is what commits."""

    def __init__(self, records: list[FileRecord]) -> None:
        self._records = records
        self._kept: tuple[contextlib.ExitStack, dict[Path, Any]] | None = None

    @contextlib.contextmanager
    def appending(self) -> Iterator[None]:
        """Within this, a file that is created again goes on where it ended."""
        with contextlib.ExitStack() as stack:
            self._kept = stack, {}
            try:
                yield
            finally:
                self._kept = None

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Generator[Any, None, None]:
        name = Path(os.fspath(path).removesuffix(".tmp"))
        if self._kept is None:
            with manifest.create_file(name, self._records) as stream:
                yield stream
            return
        stack, streams = self._kept
        if name not in streams:
            streams[name] = stack.enter_context(manifest.create_file(name, self._records))
        yield _Borrowed(streams[name])

    def exists(self, path: str | os.PathLike[str]) -> bool:
        return False  # the folder is new

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        """The file already has its final name."""


class _RowMajorPlanner(DefaultSavePlanner):
    """Stores each tensor so that its shape and dtype are enough to read it."""

    staged: dict[Any, torch.Tensor] | None = None  # by index, in place of the live tensors
    is_called_off = False

    def resolve_data(self, write_item: WriteItem) -> Any:
        if self.is_called_off:
            raise SaveError("the save was called off")
        return super().resolve_data(write_item) if self.staged is None else self.staged.pop(write_item.index)

    def transform_object(self, write_item: WriteItem, object: Any) -> Any:
        return object.detach().resolve_conj().resolve_neg().contiguous()


class TensorWriter:
    """One rank's part in a save. `plan_all` and `finish` are for rank 0. A key held by several is written once."""

    def __init__(self, folder: Path, rank: int, records: list[FileRecord]) -> None:
        self._is_coordinator = rank == 0
        self._planner = _RowMajorPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        # `files.create` syncs. Copying ahead waits only for the current GPU, so it would write unfinished copies of
        # tensors that lie on another, as they do in a script that never calls `set_device`.
        self._writer = FileSystemWriter(folder, sync_files=False, per_thread_copy_ahead=0)
        self._writer.fs = self._file_system = _SummingFileSystem(records)

    def plan(self, tensors: dict[str, Any]) -> SavePlan:
        self._planner.set_up_planner(tensors, is_coordinator=self._is_coordinator)
        self._writer.set_up_storage_writer(self._is_coordinator)
        return self._writer.prepare_local_plan(self._planner.create_local_plan())

    def plan_all(self, plans: list[SavePlan]) -> list[SavePlan]:
        plans, self._metadata = self._planner.create_global_plan(plans)
        return self._writer.prepare_global_plan(plans)

    def stage(self, plan: SavePlan, most_bytes: int) -> bool:
        """Copy what this rank is to write, so that training may go on, unless that takes too much memory."""
        if sum(item.tensor_storage_size() or 0 for item in plan.items) > most_bytes:
            return False
        planner = self._planner
        planner.staged = {item.index: planner.resolve_data(item).to("cpu", copy=True) for item in plan.items}
        planner.state_dict = {}
        return True

    def call_off(self) -> None:
        self._planner.is_called_off = True

    def write(self, plan: SavePlan) -> list[WriteResult]:
        """In batches, since torch's writer keeps its copy of each tensor from a GPU until it returns."""
        plan, results = self._planner.finish_plan(plan), []
        with self._file_system.appending():
            for items in _batches(plan.items):
                results += self._writer.write_data(dataclasses.replace(plan, items=items), self._planner).wait()
        return results

    def finish(self, results: list[list[WriteResult]]) -> None:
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


def read_tensors(tensors: dict[str, Any], folder: Path) -> None:
    """Fill each tensor, or this rank's shard of it, from the key of its name. No other rank is involved."""
    reader = FileSystemReader(folder)
    metadata = reader.read_metadata()
    reader.set_up_storage_reader(metadata, False)
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(tensors, metadata)
    with torch.no_grad():
        reader.read_data(planner.create_local_plan(), planner).wait()
