"""The CRDs' structural schemas, applied as an API server applies them. Their CEL rules are left to `tests/e2e`."""

import re

from rtj.api import crd
from rtj.api.model import parse_time

JOB, HISTORY = (
    each["spec"]["versions"][0]["schema"]["openAPIV3Schema"] for each in (crd.definition(), crd.history_definition())
)
SPEC = JOB["properties"]["spec"]

_TYPES = {"object": dict, "array": list, "string": str, "integer": int, "number": int | float, "boolean": bool}
_CHECKS = {
    "type": lambda value, kind: isinstance(value, _TYPES[kind]) and isinstance(value, bool) == (kind == "boolean"),
    "x-kubernetes-int-or-string": lambda value, _: type(value) in (int, str),
    "enum": lambda value, choices: value in choices,
    "required": lambda value, keys: value.keys() >= set(keys),
    "pattern": lambda value, pattern: not isinstance(value, str) or re.search(pattern, value),
    "format": lambda value, _: parse_time(value) is not None,
    "minimum": lambda value, least: value >= least,
    "maximum": lambda value, most: value <= most,
    **dict.fromkeys(("minLength", "minItems"), lambda value, least: len(value) >= least),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties"), lambda value, most: len(value) <= most),
}


def violations(value, schema, path=""):
    """Yield what the server would refuse, and what it would drop."""
    if failed := next((key for key, check in _CHECKS.items() if key in schema and not check(value, schema[key])), None):
        yield f"{path}: {failed}"
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from violations(item, schema["items"], f"{path}[{index}]")
    elif isinstance(value, dict):
        for key in value.keys() - ({"apiVersion", "kind", "metadata"} if not path else set()):
            if child := schema.get("properties", {}).get(key, schema.get("additionalProperties")):
                yield from violations(value[key], child, f"{path}.{key}")
            elif not schema.get("x-kubernetes-preserve-unknown-fields"):
                yield f"{path}.{key}: unknown"
