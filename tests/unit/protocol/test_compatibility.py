"""The operator must go on driving pods of an earlier release, so the JSON between the two may only grow.

`cdfe312_schema.txt` lists every key that release cdfe312 sends and expects, with its JSON type. Never edit it: when a
test here fails after a rename, restore the key with `wire.json_key`, or the tag with `wire.tagged`.
"""

import dataclasses
import enum
import types
import typing
import zlib
from pathlib import Path

from trainer_sidecar.protocol import wire
from trainer_sidecar.protocol.launching import MpiOptions
from trainer_sidecar.protocol.pod import DesiredPodState, PodReport


def describe(kind, path, is_required=False):
    """Yield the path and JSON type of `kind` and of all that it holds, and whether each is required."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        yield path, "null", is_required
        yield from describe(arguments[0], path, is_required)
    elif origin is tuple:
        yield from describe(arguments[0], f"{path}[]", is_required)
    elif origin is dict:
        yield from describe(arguments[1], f"{path}{{}}", is_required)
    elif dataclasses.is_dataclass(kind):
        yield path, "object", is_required
        hints = typing.get_type_hints(kind)
        for field in dataclasses.fields(kind):
            has_no_default = field.default is field.default_factory is dataclasses.MISSING
            yield from describe(hints[field.name], f"{path}.{wire.key_of(field)}", has_no_default)
    elif issubclass(kind, enum.Enum):
        yield from ((path, f'"{member.value}"', is_required) for member in kind)
    else:
        yield path, kind.__name__, is_required


ROWS = [row for kind in (DesiredPodState, PodReport, MpiOptions) for row in describe(kind, wire.tag_of(kind))]
CURRENT = {(path, kind) for path, kind, _ in ROWS}
SCHEMA = Path(__file__).with_name("cdfe312_schema.txt")
RELEASED = {tuple(line.split()) for line in SCHEMA.read_text().splitlines()}
RELEASED_PATHS = {path for path, _ in RELEASED}
IGNORED = {("Report.run.pulse.ranks[].in_pause", "bool")}  # released pods send it, and the operator has no use for it


def test_no_search_and_replace_has_changed_the_released_schema():
    assert zlib.crc32(SCHEMA.read_bytes()) == 2932154541


def test_every_released_tag_key_and_enum_value_is_still_there_with_its_type():
    assert wire.VERSION == 1
    assert sorted(RELEASED - CURRENT - IGNORED) == []


def test_a_key_that_was_added_to_a_released_object_has_a_default():
    added = {path for path, _, is_required in ROWS if is_required and path not in RELEASED_PATHS}

    assert sorted(path for path in added if path.rpartition(".")[0] in RELEASED_PATHS) == []


def test_the_operator_sends_no_value_that_a_released_pod_would_refuse():
    new_values = {path for path, _ in CURRENT - RELEASED if path in RELEASED_PATHS}

    assert sorted(path for path in new_values if not path.startswith("Report")) == []
