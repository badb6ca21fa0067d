"""Every message, with any content."""

import contextlib
import dataclasses
import enum
import json
import sys
import types
import typing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import TEXT, damaged, seeded, with_any_value
from trainer_sidecar.protocol import heartbeat, launching, pod, profiling, rank, timings
from trainer_sidecar.protocol.telemetry_file import StallDetails, TimingMetadata
from trainer_sidecar.protocol.wire import ProtocolError, decode, encode
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.launchers import mpi_agents
from trainer_sidecar.supervisor.preflight import verdicts


def is_message_of(module, kind):
    return dataclasses.is_dataclass(kind) and kind.__module__ == module.__name__


MODULES = (pod, heartbeat, timings, rank, launching, profiling, messages, mpi_agents, verdicts)
KINDS = [
    TimingMetadata,
    StallDetails,
    *(each for module in MODULES for each in vars(module).values() if is_message_of(module, each)),
]
PLAIN = {
    bool: st.booleans(),
    int: st.integers(1 - 2**53, 2**53 - 1),
    float: st.floats(-1e15, 1e15),
    str: TEXT,
}


def values_of(kind):
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return values_of(arguments[0]) | st.none()
    if origin is tuple:
        return st.lists(values_of(arguments[0]), max_size=2).map(tuple)
    if origin is dict:
        return st.dictionaries(TEXT, values_of(arguments[1]), max_size=2)
    if dataclasses.is_dataclass(kind):
        return st.builds(kind, **{name: values_of(hint) for name, hint in typing.get_type_hints(kind).items()})
    return st.sampled_from(kind) if issubclass(kind, enum.Enum) else PLAIN[kind]


MESSAGES = st.one_of(*map(values_of, KINDS))


def check_is_sound_or_refused(line):
    with contextlib.suppress(ProtocolError):
        message = decode(line, *KINDS)
        assert decode(encode(message), type(message)) == message


@seeded(200)
@given(MESSAGES, st.data())
def test_a_message_comes_back_whole_and_a_changed_one_is_sound_or_refused(message, data):
    line = encode(message)

    assert line.count(b"\n") == 1
    assert decode(line, type(message)) == message
    check_is_sound_or_refused(json.dumps(data.draw(with_any_value(json.loads(line)))))
    check_is_sound_or_refused(data.draw(damaged(line)))


@seeded()
@given(st.binary() | st.text())
def test_anything_else_is_refused(line):
    with pytest.raises(ProtocolError):
        decode(line, *KINDS)


@pytest.mark.parametrize("start", ['{"version":', '{"version":1,"type":"Report","health":{"verdict":'])
def test_no_depth_of_nesting_gives_another_error(start):
    for depth in (*range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()), 100_000):
        with pytest.raises(ProtocolError):
            decode(start + "[" * depth + "]" * depth + "}" * start.count("{"), pod.PodReport)
