"""Lists the names that a checkout offers to users. When a release is made, record them once from its checkout:

python tests/unit/released/names.py > tests/unit/released/RELEASE.json
"""

import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import typer.main
import yaml

# What users import, and the classes whose members they use. Members
# and parameters count only where the manual names them.
_PYTHON = {
    "trainer_sidecar": ["Training", "section"],
    "trainer_sidecar.checkpoint": ["newest_checkpoint"],
    "trainer_sidecar.integrations": ["newest_checkpoint"],
    "trainer_sidecar.integrations.huggingface": ["ResilienceCallback"],
    "trainer_sidecar.integrations.lightning": ["ResilienceCallback", "job_size"],
    "rtj.sandbox": ["Sandbox", "SandboxError"],
}
_CLASSES = {"trainer_sidecar": "Training", "rtj.sandbox": "Sandbox", "rtj.sandbox.faults": "Faults"}
# Variables, metrics, labels and annotations, and reasons and other values in backticks.
_WORDS = r"\bRTJ_[A-Z_]*[A-Z]\b|\brtj_[a-z_]*[a-z]\b|(?<=\brtj\.dev/)[a-z-]+\b|(?<=`)(?:[A-Z][a-z]+){2,}(?=`)"
_PRODUCT = ("operator", "trainer_sidecar", "charts")


def crd_fields(root):
    for path in sorted(root.glob("crds/*.yaml")):
        for version in yaml.safe_load(path.read_text())["spec"]["versions"]:
            yield from _fields(version["schema"]["openAPIV3Schema"], f"{path.stem}/{version['name']}")


def chart_values(root):
    return _fields(json.loads((root / "charts/rtj/values.schema.json").read_text()), "values")


def _fields(schema, path):
    if not isinstance(schema, dict):
        return
    yield path
    yield from (f"{path}={value}" for value in schema.get("enum", ()))
    for name, child in schema.get("properties", {}).items():
        yield from _fields(child, f"{path}.{name}")
    for key in ("items", "additionalProperties"):
        yield from _fields(schema.get(key), f"{path}[]")


def commands(command=None, path="rtj"):
    command = command or typer.main.get_command(importlib.import_module("rtj.cli.main").app)
    yield path
    flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
    yield from (f"{path} {flag}" for flag in flags if flag.startswith("-"))
    for name, child in getattr(command, "commands", {}).items():
        yield from commands(child, f"{path} {name}")


def python_names(is_shown=lambda name: True):
    for module, names in _PYTHON.items():
        for name in names:
            yield from _signature(getattr(importlib.import_module(module), name), f"{module}.{name}", is_shown)
    for module, name in _CLASSES.items():
        for member, value in inspect.getmembers(getattr(importlib.import_module(module), name)):
            if not member.startswith("_") and is_shown(member):
                yield from _signature(value, f"{name}.{member}", is_shown)


def _signature(value, path, is_shown):
    yield path
    function = value.__init__ if inspect.isclass(value) else value
    parameters = inspect.signature(function).parameters if inspect.isfunction(function) else ()
    yield from (f"{path}({name})" for name in parameters if name != "self" and is_shown(name))


def product_words(root):
    files = (path for folder in _PRODUCT for path in (root / folder).rglob("*") if path.is_file())
    return set(re.findall(r"[\w-]+", " ".join(path.read_text() for path in files if path.suffix != ".pyc")))


def record(root):
    manual = "".join(path.read_text() for path in (root / "README.md", *root.glob("docs/*.md")))
    code = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))))
    names = {
        "crd fields": crd_fields(root),
        "chart values": chart_values(root),
        "commands": commands(),
        "python": python_names(code.__contains__),
        "words": set(re.findall(_WORDS, manual)) & product_words(root),
    }
    return {kind: sorted(set(each)) for kind, each in names.items()}


if __name__ == "__main__":
    json.dump(record(Path.cwd()), sys.stdout, indent=0)
