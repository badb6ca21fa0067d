"""What comes from another pod runs no code."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import os
import pickle
import struct
from pathlib import Path

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import JSON, damaged, seeded
from trainer_sidecar.checkpoint import restoring
from trainer_sidecar.checkpoint.commit import CheckpointId
from trainer_sidecar.checkpoint.memory import planning, shards
from trainer_sidecar.checkpoint.memory.replication import ReceiverAddress
from trainer_sidecar.distributed import safe_pickle
from trainer_sidecar.errors import SaveError
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId

HEADER = ShardHeader(SnapshotId(1, 1, 2, 0), 1, 0, 5, 0)
DATA = [
    {1: (None, True, 2**70, 1.5, 1j, "é", b"b", bytearray(b"a")), "sets": [{1}, frozenset({2})]},
    [collections.defaultdict(list, a=[1]), collections.deque([1], 3), collections.Counter("aab"), range(3), slice(1)],
    [argparse.Namespace(lr=1), Path("/a"), datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)],  # noqa: UP017
    [torch.bfloat16, torch.Size([2]), torch.device("cuda", 1), torch.strided, torch.nn.ReLU().state_dict()],
    [numpy.float64(0.5), numpy.bool_(True), numpy.dtype(">i2"), numpy.zeros(0), numpy.array(3)],
    [numpy.eye(2, 3, dtype=">f4").T, numpy.arange(6)[::2], numpy.arange(8).reshape(2, 2, 2).transpose(1, 0, 2)],
]


class Call:
    """Pickles as whatever call its arguments describe."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@dataclasses.dataclass
class Best:
    loss: float


class Mode(enum.Enum):
    LOW = 1


@pytest.mark.parametrize("value", DATA)
def test_the_usual_contents_of_a_state_are_plain_data(value):
    content = pickle.dumps(value, 5)

    assert repr(safe_pickle.load_plain_data(content)) == repr(pickle.loads(content))


def test_an_array_comes_back_writable():
    assert safe_pickle.load_plain_data(pickle.dumps(numpy.ones(2), 5)).flags.writeable


def test_a_class_of_the_users_loads_once_it_is_declared_safe():
    content = pickle.dumps([Best(0.5), Mode.LOW, Call(getattr, (Mode, "LOW"))], 5)

    with pytest.raises(safe_pickle.NotPlainDataError, match=r"holds a .*Best"):
        safe_pickle.load_plain_data(content)
    with torch.serialization.safe_globals([Best, Mode]):
        assert safe_pickle.load_plain_data(content) == [Best(0.5), Mode.LOW, Mode.LOW]


@pytest.mark.parametrize("load", [safe_pickle.load_plain_data, safe_pickle.load_message])
@pytest.mark.parametrize("protocol", [0, 5])
def test_a_pickle_that_calls_a_function_is_refused(load, protocol, tmp_path):
    made = tmp_path / "made"
    calls = [(os.mkdir, (str(made),)), (Path.mkdir, (made,)), (getattr, (made, "mkdir")), (open, (str(made), "w"))]

    for call in calls:
        with pytest.raises(safe_pickle.UnsafePickleError):
            load(pickle.dumps(Call(*call), protocol))

    assert not made.exists()


@pytest.mark.parametrize(
    "content",
    [
        pickle.dumps(numpy.array([None]), 5),
        pickle.dumps(Call(numpy.ndarray, ((1,), "O", bytes(8))), 5),
        pickle.dumps(Call(numpy.dtype, ("f8", False, True), (3, "<", None, None, None, -1, -1, 63)), 5),
        pickle.dumps(argparse.Namespace, 5)[:-1] + b"N}\x8c\x04leftK\x01s\x86b.",
    ],
    ids=["an array of objects", "one over raw bytes", "a dtype that claims to hold objects", "a change of a class"],
)
def test_an_allowed_class_cannot_be_misused(content):
    with pytest.raises(safe_pickle.UnsafePickleError):
        safe_pickle.load_plain_data(content)


@seeded(100)
@given(JSON, damaged(pickle.dumps(DATA, 5)), st.integers(0, 2000))
def test_any_section_of_a_shard_is_data_or_refused(value, content, length):
    assert repr(safe_pickle.load_plain_data(pickle.dumps(value, 5))) == repr(value)
    for section in (content[:7], *(content + struct.pack("<Q", each) for each in (length, len(content)))):
        with contextlib.suppress(safe_pickle.UnsafePickleError):
            shards._read_tail(memoryview(section), safe_pickle.load_plain_data)


def test_the_records_that_ranks_exchange_are_allowed():
    records = [SaveError, Path("/a"), restoring._Offer(CheckpointId(1, 1), 1, 1, []), HEADER, {1}]
    records.append(planning._RankAssignment(0, 1, True, ReceiverAddress("::1", 1, b""), frozenset()))

    assert safe_pickle.load_message(pickle.dumps(records)) == pickle.loads(safe_pickle.dump_message(records)) == records
