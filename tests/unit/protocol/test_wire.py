import contextlib
import json
from dataclasses import dataclass, field

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzzing import seeded
from trainer_sidecar.protocol.durations import parse_duration
from trainer_sidecar.protocol.pod import (
    AttemptReport,
    DesiredAttempt,
    DesiredPodState,
    Diagnostic,
    PodReport,
    RankFailure,
    StepMark,
    TrainingProgress,
)
from trainer_sidecar.protocol.wire import ProtocolError, decode, encode, json_key, tagged

REPORT = PodReport(
    ready_stage=1,
    run=AttemptReport(
        2, 1.5, failures=(RankFailure(3, 42, 2.0, "naïve\n"),), progress=TrainingProgress(0, StepMark(1, 1.75))
    ),
    warnings=(Diagnostic("ColdStart", "why"),),
)


@pytest.mark.parametrize("message", [REPORT, DesiredPodState("job", 1, 3, DesiredAttempt(2, "::1", 80))])
def test_a_message_is_one_line_and_comes_back_whole(message):
    line = encode(message)

    assert line.count(b"\n") == 1
    assert decode(line, PodReport, DesiredPodState) == message


def test_a_peer_of_another_release_may_send_more_fields_or_fewer():
    assert decode('{"version": 1, "type": "Report", "done": true, "new": [1]}', PodReport) == PodReport(done=True)


@dataclass(frozen=True)
class Inner:
    new: int = field(metadata=json_key("old"))


@tagged("Before")
@dataclass(frozen=True)
class After:
    items: tuple[Inner, ...] = field(default=(), metadata=json_key("things"))


def test_a_renamed_class_and_field_keep_their_tag_and_key():
    line = b'{"version":1,"type":"Before","things":[{"old":1}]}\n'

    assert encode(After((Inner(1),))) == line
    assert decode(line, After) == After((Inner(1),))
    assert decode('{"version":1,"type":"Before","items":[{"new":1}]}', After) == After()
    with pytest.raises(ProtocolError, match=r"Before\.things\.old"):
        decode(line.replace(b"1}", b'"x"}'), After)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("{", "not JSON"),
        ('{"version": 2, "type": "Report"}', "version 2"),
        ('{"version": 1, "type": "Orders"}', "unexpected"),
        ('{"version": 1, "type": "Report", "done": 1}', "Report.done"),
        ('{"version": 1, "type": "Report", "run": {}}', "attempt"),
        ('{"version": 1, "type": "Report", "earlier": {"step": 1, "time": NaN}}', "Report.earlier.time"),
    ],
)
def test_a_bad_message_is_refused_by_name(line, named):
    with pytest.raises(ProtocolError, match=named):
        decode(line, PodReport)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.sampled_from(["attempt", "failures", "progress", "step"]), inner)
    ),
    max_leaves=6,
)


@seeded(100)
@given(st.sampled_from(sorted(vars(REPORT))), VALUES)
def test_any_value_gives_a_sound_report_or_a_protocol_error(key, value):
    with contextlib.suppress(ProtocolError):
        report = decode(json.dumps({"version": 1, "type": "Report", key: value}), PodReport)
        assert decode(encode(report), PodReport) == report


def test_durations():
    assert [parse_duration(text) for text in ("90s", "10m", "1h30m", "500ms", "1.5s")] == [90, 600, 5400, 0.5, 1.5]
    with pytest.raises(ValueError, match="write it as 90s"):
        parse_duration("90")
