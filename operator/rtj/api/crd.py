"""The CustomResourceDefinitions, generated from the models. `make crd` writes them to `crds/`."""

import json
import sys

import yaml

from rtj.api import history, names
from rtj.api.model import Json, Model
from rtj.api.spec import RULES_FOR_REPLICAS, JobSpec
from rtj.api.status import JobStatus

_COLUMNS = (
    ("Phase", "string", ".status.phase"),
    ("Size", "integer", ".status.replicas"),
    ("Step", "integer", ".status.step"),
    ("Restarts", "integer", ".status.restartsCounted"),
    ("Goodput", "number", ".status.goodput"),
    ("Age", "date", ".metadata.creationTimestamp"),
)

_FIXED_WHILE_RUNNING = {
    "template": "{0}.template",
    # 0 stands for auto. Kubernetes 1.29 can't bound the cost of comparing with dyn('auto'), and refuses the CRD.
    "nprocPerNode": "(has({0}.nprocPerNode) && type({0}.nprocPerNode) == int ? int({0}.nprocPerNode) : 0)",
    "launcher.kind": "({0}.?launcher.?kind.hasValue() ? {0}.launcher.kind : 'Auto')",
    "launcher.mpi.processes": "{0}.?launcher.?mpi.?processes.orValue(0)",
    "launcher.mpi.flags": "({0}.?launcher.?mpi.?flags.hasValue() ? {0}.launcher.mpi.flags : [])",
    "launcher.warmStart": "{0}.?launcher.?warmStart.orValue(true)",
    "checkpoint.path": "(has({0}.checkpoint) && has({0}.checkpoint.path) ? {0}.checkpoint.path : '')",
    "runPolicy.schedulingPolicy": "{0}.?runPolicy.?schedulingPolicy.hasValue()",
    "runPolicy.schedulingPolicy.queue": (
        "({0}.?runPolicy.?schedulingPolicy.?queue.hasValue() ? {0}.runPolicy.schedulingPolicy.queue : '')"
    ),
}


def definition() -> Json:
    spec = _schema(JobSpec, "What to train, and how to keep it training.", mention_defaults=True)
    spec["x-kubernetes-validations"] = [
        {
            "rule": "oldSelf.?suspend.orValue(false) || self.?suspend.orValue(false) || "
            f"{value.format('self')} == {value.format('oldSelf')}",
            "fieldPath": f".{path}",
            "message": "can be changed only while the job is suspended",
        }
        for path, value in _FIXED_WHILE_RUNNING.items()
    ] + RULES_FOR_REPLICAS
    schema = {
        "description": "A distributed PyTorch training run that is kept going through crashes and preemptions.",
        "type": "object",
        "required": ["spec"],
        "properties": {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {
                "type": "object",
                "properties": {"name": {"type": "string", "maxLength": names.MAX_JOB_NAME_LENGTH}},
            },
            "spec": spec,
            "status": _schema(JobStatus, "The job's state, and what has happened to it.", mention_defaults=False),
        },
    }
    version = {
        "name": names.VERSION,
        "served": True,
        "storage": True,
        "additionalPrinterColumns": [{"name": name, "type": kind, "jsonPath": path} for name, kind, path in _COLUMNS],
        "subresources": {
            "status": {},
            "scale": {
                "specReplicasPath": ".spec.replicas",
                "statusReplicasPath": ".status.replicas",
                "labelSelectorPath": ".status.selector",
            },
        },
        "schema": {"openAPIV3Schema": schema},
    }
    return _definition(names.KIND, names.PLURAL, version, shortNames=["rtj"])


def history_definition() -> Json:
    schema = {
        "description": "The history of the job with the same name, for `rtj report`. The operator writes it.",
        "type": "object",
        "properties": {
            "history": _schema(history.History, "The job's progress, scores and incidents.", mention_defaults=False)
        },
    }
    version = {"name": names.VERSION, "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
    return _definition(history.KIND, history.PLURAL, version)


DEFINITIONS = {names.PLURAL: definition, history.PLURAL: history_definition}


def _definition(kind: str, plural: str, version: Json, **other_names: list[str]) -> Json:
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower(), **other_names},
            "versions": [version],
        },
    }


def render(plural: str = names.PLURAL) -> str:
    unshared = json.loads(json.dumps(DEFINITIONS[plural]()))  # or YAML would write anchors
    return "# Generated from operator/rtj/api by `make crd`.\n" + yaml.safe_dump(unshared, sort_keys=False, width=120)


def _schema(model: type[Model], description: str, mention_defaults: bool) -> Json:
    """Rewrite pydantic's JSON Schema as the structural kind that Kubernetes takes."""
    root = model.model_json_schema()

    def structural(node: Json) -> Json:
        node = dict(node)
        if "anyOf" in node:  # always `X | None`
            node = {**node.pop("anyOf")[0], **node}
        if "$ref" in node:
            node = {**root["$defs"][node.pop("$ref").rpartition("/")[2]], **node}
        if "const" in node:
            node["enum"] = [node.pop("const")]
        default = node.pop("default", None)
        if mention_defaults and isinstance(default, str | int | float):
            node["description"] += f" Default: {default if isinstance(default, str) else json.dumps(default)}."
        if "properties" in node:
            node["properties"] = {name: structural(child) for name, child in node["properties"].items()}
        if "items" in node:
            node["items"] = structural(node["items"])
        return {key: value for key, value in node.items() if key not in ("title", "$defs")}

    return {"description": description, **structural(root)}


if __name__ == "__main__":
    print(render(*sys.argv[1:]), end="")
