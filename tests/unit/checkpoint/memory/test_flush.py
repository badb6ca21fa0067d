"""What a supervisor writes to the checkpoint volume, and when it must not."""

import asyncio
import errno
import shutil
import threading
import zlib

import pytest

from tests.waiting import wait_for
from trainer_sidecar.checkpoint import ownership
from trainer_sidecar.checkpoint.commit import CheckpointFolder
from trainer_sidecar.checkpoint.manifest import Manifest
from trainer_sidecar.checkpoint.memory import flush
from trainer_sidecar.checkpoint.storage import LocalStorage
from trainer_sidecar.protocol.pod import DesiredPodState, HeldSnapshot, SnapshotConfig
from trainer_sidecar.protocol.snapshot_memory import ShmStore
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId
from trainer_sidecar.supervisor.snapshots import SnapshotManager


class Pod:
    """The pod of rank 0 of two, in a job that has saved step 5."""

    def __init__(self, root, number=1):
        self.root, self.warnings = root / "checkpoints", []
        self.folder = CheckpointFolder(self.root / ownership.subfolder(number))
        self.folder.claim_and_list()
        self.folder.take_over([])
        self.save(5)
        self.set_owner("uid", number)
        config = SnapshotConfig(str(root / "pod"), "node", limit_bytes=10 << 20)
        shm = ShmStore(config, self.folder.path)
        self._pairs = [shm.own_slots(), shm.replica_slots()]

        async def start():
            return SnapshotManager(lambda *warning: self.warnings.append(warning), str(root / "no volume"))

        self.snapshots = asyncio.run(start())
        self.snapshots.apply_desired_state(DesiredPodState("uid", 0, 2, snapshots=config))
        self.snapshots.add_checkpoint_folder(str(self.folder.path))

    def save(self, step):
        self.folder.commit(self.folder.begin(step), Manifest(step, 2, ()))
        self.folder.prune(3)

    def set_owner(self, uid, number=1):
        owner = ownership.PathOwner(
            "team/job", entries=(ownership.TrainingRecord(number, ownership.TrainingStart("team/job", uid)),)
        )
        ownership.write_owner(LocalStorage(self.root), owner)

    def fill_slots(self, step, ranks=(0, 1)):
        """Seal the shard of rank 0 and the replica of rank 1."""
        for rank in ranks:
            pair, body = self._pairs[rank], f"step {step} of rank {rank}".encode()
            pair.make_room(len(body))
            pair.unseal_older().body[: len(body)] = body
            pair.commit(
                ShardHeader(SnapshotId(self.folder.fencing_token, step, 2, 0), rank, 0, len(body), zlib.crc32(body))
            )

    def flush(self):
        wait_for(lambda: self.snapshots.flush("uid", lambda: None), "the flush")
        return self.snapshots.held, self.snapshots.written_step

    def written(self):
        return sorted(bytes(flush.open_body(self.folder, copy)).decode() for copy in flush.stored_copies(self.folder))


@pytest.fixture
def pod(tmp_path, request):
    pod = Pod(tmp_path, getattr(request, "param", 1))
    yield pod
    pod.snapshots.close()


@pytest.mark.parametrize("pod", [1, 2], indirect=True, ids=["the first training", "the second"])
def test_only_the_newest_is_written_if_that_is_whole_and_the_next_save_removes_it(pod):
    assert pod.snapshots.held is HeldSnapshot.NONE
    pod.fill_slots(7)
    pod.fill_slots(8)
    assert pod.snapshots.held is HeldSnapshot.UNWRITTEN

    assert pod.flush() == (HeldSnapshot.NONE, 8)
    assert pod.written() == ["step 8 of rank 0", "step 8 of rank 1"]
    pod.save(9)
    assert not pod.folder.snapshots_path.exists()


def test_the_one_before_is_written_too_if_a_shard_of_the_newest_is_missing(pod):
    pod.fill_slots(7)
    pod.fill_slots(8, ranks=[0])

    assert pod.flush() == (HeldSnapshot.NONE, 7)
    assert pod.written() == ["step 7 of rank 0", "step 7 of rank 1", "step 8 of rank 0"]


def test_nothing_is_written_that_the_checkpoint_has(pod):
    pod.fill_slots(4)
    pod.fill_slots(5)

    assert pod.flush() == (HeldSnapshot.NONE, None)
    assert not pod.folder.snapshots_path.exists()


def test_a_folder_that_was_deleted_is_not_made_again(pod):
    pod.fill_slots(8)
    shutil.rmtree(pod.root)

    assert (pod.flush()[1], pod.root.exists()) == (None, False)


def test_nothing_is_written_into_another_jobs_folder(pod):
    pod.fill_slots(8)
    pod.set_owner("another uid")

    assert (pod.flush(), pod.written()) == ((HeldSnapshot.UNWRITABLE, None), [])
    assert "another job has taken it over" in pod.warnings[0][1]


def test_a_flush_ends_once_another_attempt_trains(pod, monkeypatch):
    def put_and_start(*arguments):
        monkeypatch.undo()
        LocalStorage.put(*arguments)
        (later := CheckpointFolder(pod.folder.path)).take_over(sorted(later.claim_and_list().committed))

    pod.fill_slots(8)
    monkeypatch.setattr(LocalStorage, "put", put_and_start)

    assert (pod.flush(), pod.written()) == ((HeldSnapshot.NONE, None), ["step 8 of rank 0"])


def test_a_full_volume_is_reported_once_and_tried_again(pod, monkeypatch):
    def refuse(*_):
        tries.append(None)
        raise OSError(errno.ENOSPC, "No space left on device")

    pod.fill_slots(8)
    tries = []
    monkeypatch.setattr(flush, "_RETRY_SECONDS", 0.05)
    with monkeypatch.context() as full:
        full.setattr(LocalStorage, "put", refuse)
        wait_for(lambda: pod.flush() == (HeldSnapshot.UNWRITABLE, None) and len(tries) > 1, "a second try")

    wait_for(lambda: pod.flush() == (HeldSnapshot.NONE, 8), "the snapshot")
    message = f"Could not write a snapshot to {pod.folder.path}: [Errno 28] No space left on device"
    assert pod.warnings == [("SnapshotNotWritten", message)]


def test_a_volume_that_does_not_answer_is_given_up_on_until_it_does(pod, monkeypatch):
    pod.fill_slots(8)
    answers, listing = threading.Event(), CheckpointFolder.list
    monkeypatch.setattr(CheckpointFolder, "list", lambda folder: answers.wait() and listing(folder))
    monkeypatch.setattr(flush, "_TIMEOUT_SECONDS", 0.0)

    assert pod.flush() == (HeldSnapshot.UNWRITABLE, None)
    assert "does not answer" in pod.warnings[0][1]
    monkeypatch.setattr(flush, "_TIMEOUT_SECONDS", 30.0)
    answers.set()
    wait_for(lambda: pod.flush() == (HeldSnapshot.NONE, 8), "the snapshot")


def test_a_save_that_runs_out_of_room_deletes_the_stored_snapshots(pod):
    pod.fill_slots(8)
    pod.flush()

    pod.folder.handle_full_storage()

    assert not pod.folder.snapshots_path.exists()
