"""The contract that every `Storage` must meet, what the local backend adds to it, and that nothing bypasses it."""

import errno
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.unit.checkpoint.in_memory_storage import Bucket
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.bounded_read import FileRejected
from trainer_sidecar.checkpoint import manifest, newest_checkpoint, ownership
from trainer_sidecar.checkpoint import storage as storage_module
from trainer_sidecar.checkpoint.commit import CheckpointFolder, CheckpointId
from trainer_sidecar.checkpoint.memory import planning
from trainer_sidecar.checkpoint.memory.flush import SnapshotFlush
from trainer_sidecar.checkpoint.native import NativeCheckpoints
from trainer_sidecar.checkpoint.saving import Save
from trainer_sidecar.checkpoint.storage import LocalStorage
from trainer_sidecar.distributed.control_group import ControlGroup
from trainer_sidecar.protocol import wire
from trainer_sidecar.protocol.pod import SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.training import path_ownership

# The contract. A new backend gets a line here.

BACKENDS = {
    "local": lambda tmp_path: LocalStorage,
    "in memory": lambda tmp_path: Bucket(tmp_path).storage_at,
}


@pytest.fixture(params=BACKENDS)
def storage_at(request, tmp_path):
    return BACKENDS[request.param](tmp_path)


@pytest.fixture
def storage(storage_at, tmp_path):
    return storage_at(tmp_path / "never" / "used")


def test_creating_the_root_changes_no_file(storage, storage_at):
    storage.create_root()
    storage.put("a/b", b"x")
    storage_at(storage.path).create_root()

    assert storage.walk() == {"a/b": 1}


def test_a_new_path_is_empty(storage):
    assert (list(storage.list()), list(storage.list("a/b")), storage.size("a/b"), storage.walk()) == ([], [], None, {})
    with pytest.raises(FileNotFoundError):
        storage.open("a/b")
    storage.delete("a/b")
    storage.delete_prefix("a")


@pytest.mark.parametrize("durable", [True, False])
def test_put_joins_its_parts_and_replaces_a_file(storage, durable):
    storage.put("a/b", b"something longer", durable=durable)
    storage.put("a/b", b"one", memoryview(b"two"), durable=durable)

    assert (storage.read("a/b", 6), storage.walk()) == (b"onetwo", {"a/b": 6})


def test_a_reader_never_sees_a_part_of_a_put(storage):
    versions = [bytes([number]) * 200_000 for number in range(2)]
    storage.put("a", versions[0])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(lambda: [storage.put("a", each, durable=False) for each in versions * 50])
        while not writing.done():
            assert storage.read("a", 1 << 20) in versions
        writing.result()


def test_a_streamed_file_reads_back_from_any_offset(storage):
    with storage.create("a/b") as file:
        assert [file.write(b"0123"), file.write(memoryview(b"456"))] == [4, 3]

    with storage.open("a/b") as file:
        file.seek(2)
        assert (file.read(3), file.tell(), file.read()) == (b"234", 5, b"56")


def test_an_error_while_streaming_reaches_the_caller(storage):
    with pytest.raises(KeyError), storage.create("a"):
        raise KeyError


def test_exactly_one_of_several_callers_creates_a_file(storage):
    barrier = threading.Barrier(8)

    def race(_):
        barrier.wait()
        return storage.create_if_absent("a/b/claim")

    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(race, range(8))) == [False] * 7 + [True]
    assert storage.size("a/b/claim") == 0


def test_create_if_absent_leaves_an_existing_file_alone(storage):
    storage.put("a", b"kept")

    assert (storage.create_if_absent("a"), storage.read("a", 4)) == (False, b"kept")


def test_list_gives_one_level_and_walk_gives_all(storage):
    for key in ("a/b/c", "a/b/d", "a/.e", "ab"):
        storage.put(key, b"x")

    assert [sorted(storage.list(prefix)) for prefix in ("", "a", "a/b")] == [["a", "ab"], [".e", "b"], ["c", "d"]]
    assert (storage.walk("a"), storage.size("a")) == ({"a/b/c": 1, "a/b/d": 1, "a/.e": 1}, None)


def test_deleting_takes_only_what_is_named(storage):
    for key in ("a/b/c", "a/d", "ab", "e"):
        storage.put(key, b"x")

    storage.delete_prefix("a")
    storage.delete("e")

    assert list(storage.list()) == ["ab"]


def test_the_storage_of_a_prefix_has_the_same_files(storage, storage_at):
    storage_at(storage.path / "a").put("b", b"x")

    assert storage.walk() == {"a/b": 1}


def test_read_refuses_a_file_beyond_its_limit(storage):
    storage.put("a", b"12345")

    with pytest.raises(FileRejected, match="limit of 4 bytes"):
        storage.read("a", 4)


def test_files_go_in_and_out_through_local_folders(storage):
    with storage.upload_folder() as folder:
        (folder / "a").mkdir()
        (folder / "a" / "b").write_bytes(b"weights")
    storage.sync("a/b")

    assert storage.walk() == {"a/b": 7}
    assert (storage.download_folder() / "a" / "b").read_bytes() == b"weights"


# The local backend.


def test_a_checkpoint_is_synced_before_its_manifest_appears_and_the_manifest_after(tmp_path, monkeypatch):
    def record_sync(descriptor):
        synced.append((os.readlink(f"/proc/self/fd/{descriptor}"), any(tmp_path.glob("run/*/manifest.json"))))

    synced = []
    monkeypatch.setattr(os, "fsync", record_sync)

    train(tmp_path / "run", steps=1)

    folder = newest_checkpoint(tmp_path / "run")
    names = ("__0_0.distcp", ".metadata", "rank-00000.pickle", "manifest.json.draft")
    before = [*(folder / name for name in names), folder, folder.parent, tmp_path]
    assert {(str(path), False) for path in before} | {(str(folder), True)} <= set(synced)
    assert not any("lease" in path for path, _ in synced)


def test_put_replaces_a_file_on_a_mount_that_can_neither_rename_nor_overwrite(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(storage_module, "open", lambda path, _: open(path, "xb"), raising=False)  # noqa: SIM115
    storage = LocalStorage(tmp_path)

    for content in (b"first", b"second"):
        storage.put("a", content)

    assert storage.walk() == {"a": 6}


def test_a_put_that_fails_on_a_mount_without_rename_keeps_the_old_file(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def open_only_drafts(path, mode):
        if path.suffix != ".draft":
            raise OSError(errno.ENOSPC, "No space left on device")
        return open(path, mode)

    storage = LocalStorage(tmp_path)
    storage.put("owner.json", b"first")
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(storage_module, "open", open_only_drafts, raising=False)

    with pytest.raises(OSError, match="No space"):
        storage.put("owner.json", b"second")

    assert storage.walk() == {"owner.json": 5}


def test_a_rank_that_writes_late_does_not_bring_a_discarded_checkpoint_back(tmp_path):
    """As when rank 0 fails during a background save. Such a folder would be on no record, and so never be pruned."""
    folder = CheckpointFolder(tmp_path)
    folder.take_over(sorted(folder.claim_and_list().committed))
    save = Save(ControlGroup(), folder, 1, {"model": torch.nn.Linear(2, 2)}, {}, {})

    save.discard()

    with pytest.raises(FileNotFoundError):
        save.write()
    assert not save.path.exists()


def test_renewing_a_lease_does_not_bring_a_deleted_path_back(tmp_path):
    lease = ownership.PathLease(LocalStorage(tmp_path / "run"), ownership.LeaseHolder())
    lease.try_acquire()
    shutil.rmtree(tmp_path / "run")

    lease._write()
    lease.release()

    assert not (tmp_path / "run").exists()


def test_a_stale_cached_size_is_not_taken_for_damage(tmp_path, monkeypatch):
    """NFS refreshes a file's attributes when it is opened, and not for `stat`."""
    storage = LocalStorage(tmp_path)
    storage.put("a", b"whole")
    monkeypatch.setattr(storage, "size", lambda _: 2)

    manifest.verify_file(storage, manifest.checksum_file(storage, "a"))


def test_walk_does_not_follow_a_link_to_a_folder(tmp_path):
    storage = LocalStorage(tmp_path)
    storage.put("a/b", b"x")
    (tmp_path / "a" / "parent").symlink_to(tmp_path)

    assert storage.walk() == {"a/b": 1}


@pytest.mark.parametrize("function", ["stat", "listdir"])
def test_a_failing_volume_is_not_taken_for_an_empty_one(tmp_path, monkeypatch, function):
    def fail(*_, **__):
        raise OSError(errno.EIO, "Input/output error")

    LocalStorage(tmp_path).put("a", b"")
    with monkeypatch.context() as failing, pytest.raises(OSError, match="Input/output"):
        failing.setattr(os, function, fail)
        LocalStorage(tmp_path).walk()


def test_the_supervisor_reaches_storage_with_the_standard_library_alone():
    code = "import sys, trainer_sidecar.checkpoint.memory.flush; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


# Nothing bypasses the interface.


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A job's checkpoint path, whose files are in memory. It must still not exist on the disk when the test ends."""
    path = tmp_path / "bucket"
    monkeypatch.setattr(storage_module, "LocalStorage", Bucket(tmp_path).storage_at)
    for name, value in {
        "RTJ_JOB": "team/job",
        "RTJ_JOB_UID": "uid",
        "RTJ_ATTEMPT": "0",
        "RTJ_CHECKPOINT_PATH": str(path),
    }.items():
        monkeypatch.setenv(name, value)
    yield path
    assert not path.exists()


def train(path, steps, after_step=lambda training: None, **options):
    """Train as a new attempt would. Return the first step and the weights."""
    path_ownership._trainings.clear()
    if attempt := os.environ.get("RTJ_ATTEMPT"):
        os.environ["RTJ_ATTEMPT"] = str(int(attempt) + 1)
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.parameters())
    with Training({"model": model, "optimizer": optimizer}, path=path, **{"interval": "1h", **options}) as training:
        first_step = training.step
        for _ in training.batches(steps):
            model(torch.randn(4)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step(training)
    return first_step, model.weight.tolist()


def undisturbed(tmp_path, steps):
    return train(tmp_path / "undisturbed", steps)[1]


def saved_steps(storage):
    return sorted(each.step for each in map(CheckpointId.parse, storage.list()) if each)


def test_training_saves_prunes_and_resumes_in_memory(path, tmp_path):
    storage, leases = storage_module.storage_at(path), set()
    train(path, 6, lambda _: leases.update(name for name in storage.list() if "lease" in name), interval=1e-9, keep=2)
    assert (len(leases), len(saved_steps(storage)), saved_steps(storage)[-1]) == (1, 2, 6)

    assert train(path, 9, keep=2) == (6, undisturbed(tmp_path, 9))

    assert saved_steps(storage) == [6, 9]
    assert [each.is_finished for each in ownership.read_owner(storage).entries] == [True]
    assert (newest_checkpoint(path) / ".metadata").exists()


def test_a_damaged_checkpoint_in_memory_is_skipped(path, tmp_path):
    for steps in (2, 4):
        train(path, steps)
    storage_module.storage_at(path).put(f"{CheckpointId(2, 4)}/__0_0.distcp", b"damaged")

    assert train(path, 5) == (2, undisturbed(tmp_path, 5))


def test_a_snapshot_is_flushed_to_memory_and_resumed_from(path, tmp_path, monkeypatch):
    def crash_in_step_4(training):
        if training.step == 3:
            wait_for(lambda: 3 in [each.header.snapshot_id.step for each in shm.copies()], "the snapshot")
            raise ZeroDivisionError

    config, storage = SnapshotConfig(str(tmp_path / "pod"), "node"), storage_module.storage_at(path)
    shm = ShmStore(config, path)
    monkeypatch.setenv("RTJ_SNAPSHOTS", wire.encode(config).decode())
    monkeypatch.setattr(planning, "interval_steps", lambda *_: 1)
    with pytest.raises(ZeroDivisionError):
        train(path, 6, crash_in_step_4)

    assert wait_for(SnapshotFlush(config, [path], "uid", lambda: None).poll, "the flush") == (3, None)
    shutil.rmtree(config.folder)
    [stored] = storage.walk("epochs/snapshots")
    assert b"trainer_sidecar" not in storage.read(stored, 1 << 20)  # or moving a class would make it unreadable

    assert train(path, 6) == (3, undisturbed(tmp_path, 6))
    assert storage.walk("epochs/snapshots") == {}


def test_a_frameworks_own_files_are_saved_and_found_in_memory(path):
    def write(folder):
        (folder / "shards").mkdir()
        (folder / "shards" / "weights").write_text("trained")

    def start():
        checkpoints = NativeCheckpoints(ControlGroup(), CheckpointFolder(path), "Lightning", pytest.fail)
        found = checkpoints.find()
        checkpoints.take_over()
        return checkpoints, found

    start()[0].save(7, write, {"position": 3})

    found = start()[1]
    assert (found.step, found.progress) == (7, {"position": 3})
    assert (found.path / "shards" / "weights").read_text() == "trained"


def test_a_copied_checkpoint_in_memory_is_never_pruned(path):
    """A prefix without files does not exist there, so the folder could pass for one without `epochs/written`."""
    train(path / "other", 2)
    source, target = storage_module.storage_at(path / "other"), storage_module.storage_at(path)
    for key in source.walk(str(CheckpointId(1, 2))):
        target.put(key, source.read(key, 1 << 20))
    with pytest.raises(ZeroDivisionError):
        train(path, 4, lambda _: 1 / 0)

    train(path, 4, keep=1)

    assert saved_steps(target) == [2, 4]
