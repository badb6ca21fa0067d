"""Loads the YAML tables in this package, and applies the rows that the chart's values add or change."""

import re
from collections.abc import Mapping
from importlib import resources
from typing import Annotated, TypeVar

import yaml
from pydantic import BeforeValidator, ConfigDict, ValidationError

from rtj.api.model import Json, Model


def _compiled(pattern: object) -> object:
    """Compile a pattern. pydantic's own check does not say what is wrong, and lets some of these errors escape."""
    try:
        return re.compile(pattern) if isinstance(pattern, str) else pattern
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression ({error})") from None


Pattern = Annotated[re.Pattern[str], BeforeValidator(_compiled)]


class TableRow(Model):
    model_config = ConfigDict(extra="forbid", frozen=True)

    source: str = "the chart's values"


AnyRow = TypeVar("AnyRow", bound=TableRow)


class TableError(ValueError):
    """A row of the chart's values can't be used."""


def load_table(table: str, kind: type[AnyRow], overrides: Mapping[str, Json]) -> dict[str, AnyRow]:
    """Return the rows by name, new ones first. An override of a known row changes only the fields that it names."""
    text = resources.files(__package__).joinpath(f"{table}.yaml").read_text()
    known: dict[str, Json] = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    rows = {}
    for name in [*(name for name in overrides if name not in known), *known]:
        if not isinstance(override := overrides.get(name, {}), Mapping):
            raise TableError(f"the chart's value {table}.{name} is wrong: it must be a mapping of a row's fields")
        try:
            rows[name] = kind.model_validate({**known.get(name, {}), **override})
        except ValidationError as error:
            problems = "; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            raise TableError(f"the chart's value {table}.{name} is wrong: {problems}") from None
    return rows
