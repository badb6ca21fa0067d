"""Installs rtj's Helm chart, with the operator running from the workspace image on a node of its own."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from rtj import shipped
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import WORKSPACE_IMAGE
from rtj.sandbox.layout import OPERATOR_NODE, OPERATOR_TAINT
from rtj.sandbox.processes import last_lines, run

DEFAULT_CHART = shipped.CHART
RELEASE = "rtj"
NAMESPACE = "rtj-system"
_TIMEOUT = "90s"

_repository, _tag = WORKSPACE_IMAGE.split(":")
VALUES = {
    "image": {"repository": _repository, "tag": _tag, "pullPolicy": "Never"},
    "nodeSelector": {"kubernetes.io/hostname": OPERATOR_NODE},
    "tolerations": [{"operator": "Equal", **OPERATOR_TAINT}],
}


def check_request(chart: Path | None, overrides: Sequence[str]) -> None:
    """Reject a bad `--chart` or `--set` before anything is started."""
    if chart is None and overrides:
        raise SandboxError("--set changes the chart's values, so it can't be used with --no-chart.")
    if chart is not None and not chart.exists():
        raise SandboxError(f"There is no chart at {chart}: name one with --chart, or pass --no-chart.")
    for override in overrides:
        if "=" not in override:
            raise SandboxError(f"--set takes key=value, not {override!r}.")


def install(chart: Path, overrides: Sequence[str], exports: Mapping[str, str]) -> None:
    """Run `helm install` and wait for the operator. `exports` are the variables that point Helm at the sandbox."""
    # HELM_KUBEAPISERVER and its like would send the release to another cluster.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HELM_")} | dict(exports)
    options = ["--namespace", NAMESPACE, "--create-namespace", "--wait", "--timeout", _TIMEOUT, "--values", "-"]
    options += [f"--set={override}" for override in overrides]
    try:
        run("helm", "install", RELEASE, chart.absolute(), *options, stdin=json.dumps(VALUES), env=environment)
    except SandboxError as error:
        raise SandboxError(
            f"The chart did not install ({error}{_operator_log(environment)}): "
            "correct that, or pass --no-chart and install it by hand to investigate."
        ) from error


def _operator_log(environment: Mapping[str, str]) -> str:
    """Return the end of the operator's log as a clause for an error message, or "" if there is no log."""
    try:
        log = run("kubectl", "logs", "--namespace", NAMESPACE, f"deployment/{RELEASE}", "--tail=20", env=environment)
    except SandboxError:
        return ""
    return f"; the operator said: {last_lines(log, 3)}"
