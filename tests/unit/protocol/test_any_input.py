"""The pod's small parsers: what was written reads back, and anything else gives nothing or the parser's own error."""

import re
from pathlib import Path

from hypothesis import example, given
from hypothesis import strategies as st

from tests.fuzzing import damaged, phrases, seeded
from trainer_sidecar import cgroup, procfs
from trainer_sidecar.protocol import constants, log_lines, stacks
from trainer_sidecar.protocol.durations import parse_duration
from trainer_sidecar.protocol.snapshot_slots import ShardHeader, SnapshotId
from trainer_sidecar.supervisor import command_line, environment
from trainer_sidecar.supervisor.command_line import calls_program
from trainer_sidecar.supervisor.launchers import mpi
from trainer_sidecar.training import settings

COUNTS = st.integers(0, 10**8)


@seeded()
@given(COUNTS, COUNTS, phrases("1", ".", "s", "ms", "m", "h", "-", "e"))
def test_durations(minutes, seconds, text):
    assert parse_duration(f"{minutes}m{seconds}s") == 60 * minutes + seconds
    try:
        assert parse_duration(text) >= 0
    except ValueError as error:
        assert "is not a duration" in str(error)


@seeded()
@given(COUNTS, st.integers(1, 64), st.integers(0, 9999), st.booleans(), phrases("rtj: attempt ", "[rank", "1", "]:"))
def test_markers_in_logs(attempt, ranks, node_rank, is_tagged, text):
    line = "rtj: " + log_lines.ranks_marker(attempt, ranks, node_rank, True, is_tagged)

    assert log_lines.parse_marker(text + line) == log_lines.AttemptMarker(attempt, ranks, node_rank, is_tagged)
    assert log_lines.split_rank_tag(log_lines.rank_tag(attempt) + text) == (attempt, text)
    assert text.endswith(log_lines.split_rank_tag(text)[1])
    assert log_lines.parse_marker(text) is None


@seeded()
@given(st.builds(ShardHeader, st.builds(SnapshotId, *[COUNTS] * 4), *[COUNTS] * 4), st.data())
def test_a_slots_header(header, data):
    is_possible = header.rank < header.snapshot_id.world_size and header.split <= header.length

    assert ShardHeader.decode(header.encode()) == (header if is_possible else None)
    assert ShardHeader.decode(data.draw(damaged(header.encode()))) in (header, None)


WORDS = st.sampled_from(["-m", "-mx", "-W", "-X", "-u", "-c", "-x", "A=b", "train.py", "torchrun", "", "\0", "\udcff"])


@seeded()
@given(st.sampled_from(["python", "/bin/python3.10", "sh", ""]), st.lists(WORDS, max_size=5))
def test_command_lines(program, words):
    if call := command_line.parse_python([program, *words]):
        target = [["-m", call.target], [f"-m{call.target}"]] if call.is_module else [[call.target]]
        assert words in [[*call.options, *each, *call.arguments] for each in target]
    assert not (command_line.is_torchrun([program, *words]) and command_line.is_training_script([program, *words]))
    assert calls_program([program, *words], re.compile("torchrun")) == ("torchrun" in words)
    assert mpi.exported_variables(words) in ({}, {"A": "b"})


@seeded()
@given(phrases("10.0.0.1", "29500", ":", "port=", "]", "$(", ")", "\\1"), st.sampled_from(["", "--port"]))
def test_a_store_address_that_became_a_reference_expands_to_what_it_was(text, label):
    values = {"MASTER_ADDR": "10.0.0.1", "MASTER_PORT": "29500"}

    assert environment.expand(environment.restore_store_references(text, label, values), values) == text


VARIABLES = [
    constants.CHECKPOINT_PATH_ENV,
    constants.CHECKPOINT_INTERVAL_ENV,
    constants.CHECKPOINT_KEEP_ENV,
    constants.STOP_SIGNAL_ENV,
    "WORLD_SIZE",
]


@seeded(60)
@given(st.sampled_from(VARIABLES), phrases("1", "s", "auto", "SIGTERM", "~", "/", "-"))
@example(constants.CHECKPOINT_PATH_ENV, "~nobody-at-all/checkpoints")
def test_a_bad_setting_is_named(variable, text):
    try:
        settings.resolve({variable: text})
    except ValueError as error:
        assert str(error).startswith(variable)
    assert settings.launched_world_size({variable: text}) >= 0


@seeded()
@given(phrases("Thread 0x", "1f", '\n  File "a.py", line ', "7", " in f", "\n\n"))
@example('Thread 0x1f\n  File "a.py", line ' + "9" * 5000 + " in f")
def test_a_dump_of_stacks(text):
    assert len(stacks.render(stacks.parse_dump(text, 0x1F))) <= stacks.MAX_CHARACTERS
    dump = f'Thread 0x1f (most recent call first):\n  File "a.py", line 7 in f\n\n{text}'
    assert stacks.parse_dump(dump, 0x1F) == [stacks.Frame("a.py", 7, "f")]


@seeded()
@given(st.text(") (S1\n", max_size=15))
def test_a_process_of_any_name(name):
    stat = procfs.parse_stat(f"7 ({name}) S{' 1' * 49}\n")

    assert (stat.name, stat.state) == (name, "S")


@seeded()
@given(phrases("0::", "4:memory:", "/", "a", ".."), phrases("1 2 0:3 / /sys rw - cgroup2 x rw", "cgroup", "-", "/"))
def test_lists_of_cgroups_and_mounts(cgroups, mounts):
    assert all(isinstance(each, Path) for each in cgroup._candidate_events_files(cgroups, mounts))
