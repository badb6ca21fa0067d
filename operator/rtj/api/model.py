"""The base class of the spec and status models, and helpers for the JSON that they are read from."""

from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, WithJsonSchema
from pydantic.alias_generators import to_camel

Json = dict[str, Any]
OPEN_OBJECT: Json = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
MAX_DEPTH = 100
_FIRST_TIME, _LAST_TIME = -62_135_596_800, 253_402_300_799  # the years 1 to 9999, which `format_time` can write


class Model(BaseModel):
    """Fields are camelCase on the wire, and their docstrings are what `kubectl explain` shows."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True, use_attribute_docstrings=True)

    def to_json(self) -> Json:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)


def rules(messages_by_rule: dict[str, str]) -> ConfigDict:
    """Return the `model_config` that has the API server enforce these CEL rules."""
    validations: list[Any] = [{"rule": rule, "message": message} for rule, message in messages_by_rule.items()]
    return ConfigDict(json_schema_extra={"x-kubernetes-validations": validations})


def parse_time(value: str | float) -> float:
    """Return the Unix time of an RFC 3339 string. A number is only checked for its range."""
    seconds = datetime.fromisoformat(value).timestamp() if isinstance(value, str) else value
    if isinstance(seconds, int | float) and not _FIRST_TIME <= seconds <= _LAST_TIME:  # pydantic refuses other types
        raise ValueError(f"{value} is outside the years 1 to 9999")
    return seconds


def format_time(seconds: float) -> str:
    return datetime.fromtimestamp(round(seconds, 3), UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


# Unix time in Python, RFC 3339 on the wire.
Timestamp = Annotated[
    float,
    BeforeValidator(parse_time),
    PlainSerializer(format_time),
    WithJsonSchema({"type": "string", "format": "date-time"}),
]


def is_too_deep(value: Json) -> bool:
    """Say whether parsed JSON is nested beyond `MAX_DEPTH`, so that copying or dumping it could overflow the stack."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (child for each in level for child in (each.values() if isinstance(each, dict) else each))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return False
    return True
