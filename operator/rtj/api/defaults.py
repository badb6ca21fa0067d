"""Merges the chart's `jobDefaults` under a job's own spec, and checks them. docs/defaults.md has the rules.

The merge happens each time that a job is read, from the copy in its `status.defaults`, so the stored spec never
changes.
"""

import copy
import re
from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from rtj.api import names
from rtj.api.model import Json, is_too_deep
from rtj.api.spec import MAX_RANKS_PER_POD, JobSpec
from rtj.api.units import DurationField
from trainer_sidecar.protocol import durations

_MERGE_KEYS = {
    "volumeMounts": "mountPath",
    "tolerations": "key",
    "ports": "containerPort",
}  # other lists are merged by name
_WHOLE_ITEMS = (
    "env",
    "volumes",
    "volumeMounts",
    "tolerations",
)  # never merged: a variable or volume could get two sources
_PER_JOB_FIELDS = (
    ("replicas",),
    ("suspend",),
    ("elasticPolicy",),
    ("checkpoint", "path"),
    ("template", "spec", "nodeName"),
)
_SMALLEST_JOB: Json = {"replicas": 1, "template": {"spec": {"containers": [{"name": names.TRAINER_CONTAINER}]}}}


def with_defaults(spec: Json, defaults: Json | None) -> Json:
    """Return the spec with the defaults merged under it. Neither argument is changed."""
    if not defaults or is_too_deep(spec):  # copying would overflow the stack, and no pod is made from it
        return spec
    under, own = copy.deepcopy(defaults), spec["template"]["spec"]["containers"]
    for container in _containers_in(under) or ():
        if len(own) == 1 and container.get("name") == names.TRAINER_CONTAINER:
            container["name"] = own[0]["name"]
    merged: Json = _merge(under, spec, "")
    return merged


def problems_in(defaults: Json) -> list[str]:
    """Return what is wrong with the defaults. The API server never sees them, so nothing else checks them."""
    problems = [
        f"{'.'.join(path)} can't have a default: each job sets its own"
        for path in _PER_JOB_FIELDS
        if _at(defaults, path) is not None
    ]
    problems += [f"{path} is not a field of a job's spec" for path in _unknown_fields(defaults, JobSpec)]
    try:
        JobSpec.model_validate(with_defaults(_SMALLEST_JOB, defaults))
    except ValidationError as error:
        problems += [f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    if _containers_in(defaults) is None:
        problems.append("template is not a pod template")
    return problems + _cel_rule_violations(defaults)


def _containers_in(defaults: Json) -> list[Json] | None:
    """Return the template's containers, or None if they are not a list of objects."""
    containers = _at(defaults, ("template", "spec", "containers")) or []
    return containers if isinstance(containers, list) and all(isinstance(each, dict) for each in containers) else None


def _cel_rule_violations(defaults: Json) -> list[str]:
    """Check what the models leave to the CRD's CEL rules, but only as far as no job could run otherwise.

    Released charts accepted the rest, such as a duration of zero, and an upgrade must not refuse it.
    """
    problems = [
        f"{'.'.join(path)} {duration.must_be} such as 90s"
        for path, duration in _durations_in(JobSpec)
        if isinstance(text := _at(defaults, path), str)
        and text not in duration.words
        and not re.fullmatch(durations.PATTERN, text)
    ]
    if isinstance(ranks := defaults.get("nprocPerNode"), int) and not 1 <= ranks <= MAX_RANKS_PER_POD:
        problems.append(f"nprocPerNode must be auto, or a number from 1 to {MAX_RANKS_PER_POD}")
    return problems


def _merge(under: Any, over: Any, field: str) -> Any:
    if over is None:
        return under
    if isinstance(under, dict) and isinstance(over, dict):
        return {key: _merge(under.get(key), over.get(key), key) for key in under | over}
    key = _MERGE_KEYS.get(field, "name")
    if not (_is_keyed(under, key) and _is_keyed(over, key)):
        return copy.deepcopy(over)
    # The defaults come first, so that the job's variables can refer to theirs.
    own = {item.get(key) for item in over}
    bases = {} if field in _WHOLE_ITEMS else {item.get(key): item for item in under}
    return [item for item in under if item.get(key) not in own] + [
        _merge(bases.get(item.get(key)), item, "") for item in over
    ]


def _is_keyed(items: Any, key: str) -> bool:
    """Say whether a list is merged item by item. An empty one is not, so a job can refuse the defaults with it.

    Tolerations always are, since one that tolerates everything has no key.
    """
    if not isinstance(items, list) or not items:
        return False
    return all(isinstance(item, dict) and (key == "key" or isinstance(item.get(key), str | int)) for item in items)


def _at(tree: Any, path: tuple[str, ...]) -> Any:
    for key in path:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree


def _unknown_fields(value: Any, model: type[BaseModel]) -> list[str]:
    fields, unknown = {field.alias: field.annotation for field in model.model_fields.values()}, []
    for item in value if isinstance(value, list) else [value]:
        for key, child in item.items() if isinstance(item, dict) else ():
            if key not in fields:
                unknown.append(key)
            for kind in _models_in(fields.get(key)):
                unknown += [f"{key}.{path}" for path in _unknown_fields(child, kind)]
    return unknown


def _durations_in(model: type[BaseModel], *above: str) -> Iterator[tuple[tuple[str, ...], DurationField]]:
    for name, field in model.model_fields.items():
        path = (*above, field.alias or name)
        yield from ((path, each) for each in field.metadata if isinstance(each, DurationField))
        for kind in _models_in(field.annotation):
            yield from _durations_in(kind, *path)


def _models_in(annotation: Any) -> list[type[BaseModel]]:
    kinds = (annotation, *get_args(annotation))
    return [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)]
