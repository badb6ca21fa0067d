import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trainer_sidecar.checkpoint import manifest
from trainer_sidecar.checkpoint.manifest import FileRecord, Manifest, Pin
from trainer_sidecar.errors import DamagedError, RestoreError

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
