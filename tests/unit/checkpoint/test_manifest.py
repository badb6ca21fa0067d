"""Manifests, pins and checkpoints' names, with valid, damaged and arbitrary content."""

import contextlib
import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.fuzzing import phrases, seeded, with_any_value
from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.commit import CheckpointId
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest, Pin
from trainer_sidecar.checkpoint.storage import LocalStorage
from trainer_sidecar.errors import DamagedError, RestoreError, SaveError

MANIFEST = Manifest(120, 3, (FileRecord("__0_0.distcp", 4096, 123456),))
TEXT = manifest.encode(MANIFEST)


def test_documents_read_back():
    assert manifest.decode_manifest(TEXT) == MANIFEST
    assert manifest.decode_pin(manifest.encode(Pin(("a", "b")))) == Pin(("a", "b"))


@given(st.integers(0, len(TEXT) - 1), st.integers(0, 255))
def test_no_changed_byte_gives_another_manifest(index, byte):
    with contextlib.suppress(DamagedError, RestoreError):
        assert manifest.decode_manifest(TEXT[:index] + bytes([byte]) + TEXT[index + 1 :]) == MANIFEST


@pytest.mark.parametrize("text", [b"", TEXT[:-9], b"[]", b"{}", b'{"version": 1}', b"\xff", manifest.encode(Pin(()))])
def test_anything_else_is_damage(text):
    with pytest.raises(DamagedError):
        manifest.decode_manifest(text)


def test_a_newer_format_is_not_damage():
    with pytest.raises(RestoreError, match="version 2"):
        manifest.decode_manifest(b'{"version": 2}')


COUNTS = st.integers(0, 2**64)
NAMES = st.lists(st.sampled_from(["a", ".metadata", "..a", "é", "\udcff", " "]), min_size=1, max_size=3).map("/".join)
RECORDS = st.lists(st.builds(FileRecord, NAMES, COUNTS, COUNTS), max_size=3).map(tuple)
BODY = {"version": 1, "step": 1, "world_size": 1, "files": [{"name": "a", "size": 1, "crc32": 1}], "inherits": ["a"]}


def with_checksum(body):
    return json.dumps({**body, "crc32": manifest._checksum(body)}).encode()


@seeded()
@given(st.builds(Manifest, COUNTS, st.integers(1, 10**6), RECORDS), st.builds(CheckpointId, COUNTS, COUNTS, COUNTS))
def test_what_is_written_reads_back(contents, checkpoint):
    assert manifest.decode_manifest(manifest.encode(contents)) == contents
    [name] = manifest.decode_pin(manifest.encode(Pin((str(checkpoint),)))).inherits
    assert CheckpointId.parse(name) == checkpoint


@seeded(120)
@given(with_any_value(BODY).map(with_checksum) | st.binary())
def test_even_with_the_right_checksum_a_document_is_usable_or_damaged(tmp_path_factory, text):
    with contextlib.suppress(DamagedError, RestoreError):
        contents = manifest.decode_manifest(text)
        assert contents.step >= 0 and contents.world_size >= 1
        for record in sorted(contents.files, key=lambda record: -record.size):
            manifest.verify_file(LocalStorage(tmp_path_factory.getbasetemp() / "none"), record)
    with contextlib.suppress(DamagedError, RestoreError):
        for name in manifest.decode_pin(text).inherits:
            CheckpointId.parse(name)


@pytest.mark.parametrize("name", ["../other-job/a", "/a", "a/../../b", "", "a\0", "\ud800"])
def test_a_manifest_names_only_files_within_its_folder(name):
    with pytest.raises(DamagedError, match="is not a manifest"):
        manifest.decode_manifest(with_checksum({**BODY, "files": [{"name": name, "size": 0, "crc32": 0}]}))


def test_a_manifest_that_could_not_be_read_is_not_written(monkeypatch):
    monkeypatch.setattr(manifest, "MAX_BYTES", 100)
    with pytest.raises(SaveError, match="the limit is 100"):
        manifest.encode(Manifest(1, 1, (FileRecord("a" * 100, 0, 0),)))


@seeded()
@given(phrases("epoch-", "000001", "-step-", "000000002", "-", "1"))
@example(f"epoch-{'9' * 5000}-step-000000002")
def test_a_name_is_a_checkpoints_only_as_we_would_write_it(name):
    assert (parsed := CheckpointId.parse(name)) is None or str(parsed) == name
