"""The manual's page on the spec, generated from the models by way of the CRD. `make crd` writes it to docs/spec.md."""

from collections.abc import Iterator

from rtj.api import crd
from rtj.api.model import Json

_INTRODUCTION = """\
<!-- Generated from operator/rtj/api by `make crd`. -->

# The spec

Every field of a ResilientTrainingJob's `spec`, as `kubectl explain rtj.spec` describes it. Only `replicas` and
`template` are required, and a cluster may have [defaults](defaults.md) of its own. A field marked † can be changed only
while the job is suspended, and any other at any time. A duration is written `90s`, `10m` or `1h`.
"""
_TOPICS = {
    "elasticPolicy": "[sizes and spares](sizes.md)",
    "launcher": "[launchers](launchers.md) and [warm starts](jobs.md#warm-starts)",
    "checkpoint": "[making a script resumable](training.md) and [snapshots](snapshots.md)",
    "preemption": "[notices](faults.md#notices)",
    "hangs": "[hangs](hangs.md)",
    "stragglers": "[stragglers](stragglers.md)",
    "preflight": "[preflight](nodes.md#preflight)",
    "profiling": "[profiling](profiling.md)",
    "runPolicy": "[the budget](faults.md#the-budget) and [waiting](waiting.md)",
    "template": "[what rtj does to the template](jobs.md#what-rtj-does-to-the-template)",
}
_RULES = "x-kubernetes-validations"
_HEADER = "| Field | Values | Default | Meaning |\n|---|---|---|---|\n"
_NO_PRACTICAL_LIMIT = 1_000_000


def render() -> str:
    spec = crd.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    fields = dict(_fields(spec))
    for rule in spec[_RULES]:
        field = fields[rule["fieldPath"].removeprefix(".")]
        if "oldSelf" in rule["rule"]:
            field["fixed"] = True
        else:
            field[_RULES] = [*field.get(_RULES, ()), rule]
    groups = [name for name, field in spec["properties"].items() if "properties" in field]
    parts = [_INTRODUCTION, _table({name: fields[name] for name in spec["properties"] if name not in groups})]
    for name in groups:
        see = f" See {_TOPICS[name]}." if name in _TOPICS else ""
        parts.append(f"## {name}{_mark(fields[name])}\n\n{_meaning(fields[name])}{see}\n")
        parts.append(_table({path: field for path, field in fields.items() if path.startswith(f"{name}.")}))
    return "\n".join(parts)


def _fields(schema: Json, prefix: str = "") -> Iterator[tuple[str, Json]]:
    for name, field in schema.get("properties", {}).items():
        yield prefix + name, {**field, "is_required": name in schema.get("required", ())}
        yield from _fields(field.get("items", field), f"{prefix}{name}{'[]' if 'items' in field else ''}.")


def _table(fields: dict[str, Json]) -> str:
    rows = (
        f"| `{path}`{_mark(field)} | {_values(field)} | {_default(field)} | {_meaning(field)} |\n"
        for path, field in fields.items()
    )
    return _HEADER + "".join(rows)


def _mark(field: Json) -> str:
    return " †" if field.get("fixed") else ""


def _values(field: Json) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "minimum" in field:
        has_limit = field.get("maximum", _NO_PRACTICAL_LIMIT) < _NO_PRACTICAL_LIMIT
        return f"{field['minimum']:,}" + (f" to {field['maximum']:,}" if has_limit else " or more")
    if "items" in field:
        items = field["items"]
        return f"list, each {_values(items)}" if "minimum" in items else f"list of {items['type']}s"
    if field.get("pattern") == "^/":
        return "absolute path"
    if _is_described_by_its_rule(field):
        rule: str = field[_RULES][0]["message"]
        return rule.removeprefix("must be ").partition(" above zero")[0]
    kind: str = field["type"]
    return kind


def _is_described_by_its_rule(field: Json) -> bool:
    """True for durations and `nprocPerNode`, whose CEL rule says more than their type."""
    return _RULES in field and field.get("type", "string") == "string"


def _default(field: Json) -> str:
    default = field["description"].partition(" Default: ")[2].removesuffix(".")
    return "required" if field["is_required"] else default and f"`{default}`"


def _meaning(field: Json) -> str:
    rules = (
        () if _is_described_by_its_rule(field) else [*field.get(_RULES, ()), *field.get("items", {}).get(_RULES, ())]
    )
    meaning = " ".join(field["description"].partition(" Default: ")[0].split())
    return meaning + (f" Checked: {'; '.join(rule['message'] for rule in rules)}." if rules else "")


if __name__ == "__main__":
    print(render(), end="")
