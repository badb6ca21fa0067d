"""Finds what relies on the old operator's host names, variables and pod labels.

In the job's own template, a reference with an exact equivalent is rewritten, and any other gets a warning. Documents
that pass through, such as a Service with a selector or a ConfigMap with a script, only get warnings.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from rtj.api import names
from rtj.api.model import Json
from rtj.api.names import TORCHRUN_CALL
from rtj.convert.documents import Document
from rtj.convert.draft import Draft
from rtj.convert.fields import ManifestWarning, is_number, shown, texts_in
from trainer_sidecar.protocol.launching import LauncherKind

_NAME_KEYS = ("training.kubeflow.org/job-name", "jobset.sigs.k8s.io/jobset-name")
_OPERATORS_KEY = re.compile(r"(training\.kubeflow\.org|(alpha\.)?jobset\.sigs\.k8s\.io)/[\w.-]+")
_FOREIGN_KEY = re.compile(
    rf"{_OPERATORS_KEY.pattern}|batch\.kubernetes\.io/[\w.-]+"
    r"|job-name|replica-(type|index)|(pytorch|mpi)-(job|replica)-(name|type|index|role)|HPJob"
)
_FIELD_PATH = re.compile(r"metadata\.(?:labels|annotations)\[['\"](.+)['\"]\]")
_NODE_RANK_SOURCE = {"fieldRef": {"fieldPath": f"metadata.labels['{names.NODE_RANK_LABEL}']"}}
_RANK_VARIABLES = ("RANK", "PET_NODE_RANK")
_SIZE_VARIABLES = ("WORLD_SIZE", "PET_NNODES")
_SET_BY_RTJ = (
    *(*_RANK_VARIABLES, *_SIZE_VARIABLES, "LOCAL_RANK", "PET_NPROC_PER_NODE"),
    *("MASTER_ADDR", "MASTER_PORT", "PET_MASTER_ADDR", "PET_MASTER_PORT", "PET_RDZV_ENDPOINT"),
)
_USE_OF_VARIABLE = re.compile(rf"\$[({{]?({'|'.join(_SET_BY_RTJ)})\b")
_OVERRIDDEN_FLAG = re.compile(r"--(master[-_]addr|rdzv[-_]endpoint)[=\s]+[\"']?$")
_RANK_FROM_HOSTNAME = re.compile(r"\$\{HOSTNAME##\*-\}|\bhostname\b[^\n;]*\|\s*(awk|cut|sed|rev|grep)")


def rewrite_references(draft: Draft) -> None:
    """Rewrite or warn of each reference in the draft's template."""
    _remove_own_variables(draft)
    for container in draft.role.containers:
        for variable in container.get("env", ()):
            _rewrite_variable(draft, container, variable)
        _warn_about_hostnames(draft, container)
        _warn_about_unset_variables(draft, container)
    for key in draft.role.pod.keys() & {"affinity", "topologySpreadConstraints", "volumes"}:
        draft.role.pod[key] = _with_own_labels(draft, key, draft.role.pod[key])
    for key in draft.role.pod.keys() & {"hostname", "subdomain"}:
        draft.role.warn(f"the template's {key} won't give each pod a DNS name of its own: remove it", near=key)


def _hostnames_in(text: str, draft: Draft) -> Iterator[re.Match[str]]:
    for match in re.finditer(rf"(?<![\w-])(?:{draft.hostnames})(?![\w-])", text) if draft.hostnames else ():
        is_folder = text.endswith("/", 0, match.start()) and not text.endswith("//", 0, match.start())
        if not is_folder:
            yield match


def _key_of(variable: Json) -> str | None:
    match = _FIELD_PATH.fullmatch(variable.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", ""))
    return match[1] if match else None


def _is_operators_key(draft: Draft, key: str) -> bool:
    """Whether the old operator set this label or annotation, rather than the template."""
    metadata = draft.role.template.get("metadata", {})
    is_given = key in metadata.get("labels", ()) or key in metadata.get("annotations", ())
    return bool(_FOREIGN_KEY.fullmatch(key)) and not is_given


def _remove_own_variables(draft: Draft) -> None:
    """Remove variables that rtj sets, or the kubelet would expand `$(MASTER_ADDR)` to the template's value."""
    role = draft.role
    for variable in [each for each in role.trainer.get("env", ()) if each.get("name") in _SET_BY_RTJ]:
        role.trainer["env"].remove(variable)
        name, value = variable["name"], variable.get("value", "")
        if name == "PET_NPROC_PER_NODE" and is_number(value):
            is_same = draft.spec.setdefault("nprocPerNode", int(value)) == int(value)
        elif name in _RANK_VARIABLES:
            is_same = _key_of(variable) in draft.index_keys
        else:
            is_same = name in _SIZE_VARIABLES and value == str(role.pods)
        if not is_same:
            old = shown(value or _key_of(variable) or variable.get("valueFrom"))
            advice = "check that nothing relies on the old value"
            role.warn(f"the variable {name} ({old}) is removed, since rtj sets its own: {advice}", near=value or name)
    if not role.trainer.get("env", True):
        del role.trainer["env"]


def _rewrite_variable(draft: Draft, container: Json, variable: Json) -> None:
    key = _key_of(variable)
    if not key or not _is_operators_key(draft, key):
        return
    if key in _NAME_KEYS:
        variable["valueFrom"] = {"fieldRef": {"fieldPath": f"metadata.labels['{names.JOB_NAME_LABEL}']"}}
    elif key in draft.constants:
        del variable["valueFrom"]
        variable["value"] = draft.constants[key]
    elif key in draft.index_keys or key.endswith("index"):
        in_paths = f"$({variable.get('name')})" in str(container.get("volumeMounts"))
        del variable["valueFrom"]
        # rtj's variable follows a change of node rank. But only the trainer's command gets it, so all else needs the
        # label.
        uses_rtj_variable = (
            container is draft.role.trainer and draft.launcher != LauncherKind.MPI.value and not in_paths
        )
        variable |= {"value": "$(PET_NODE_RANK)"} if uses_rtj_variable else {"valueFrom": _NODE_RANK_SOURCE}
        if key not in draft.index_keys:
            draft.role.warn(
                f"{variable.get('name')} was {key}, and now counts all pods, from 0 to {draft.role.pods - 1}: "
                "if your code reads it, take out any arithmetic that made a rank of it",
                near=variable.get("name", ""),
            )
    else:
        draft.role.warn(f"{variable.get('name')} reads {key}, which rtj's pods don't have: give it a value", near=key)


def _with_own_labels(draft: Draft, field: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {
            _with_own_labels(draft, field, key): _with_own_labels(draft, field, each) for key, each in value.items()
        }
    if isinstance(value, list):
        return [_with_own_labels(draft, field, each) for each in value]
    if not isinstance(value, str):
        return value
    path = _FIELD_PATH.fullmatch(value)
    key = path[1] if path else value
    if (field == "volumes" and not path) or not _is_operators_key(draft, key):
        return value
    if key in _NAME_KEYS or key in draft.index_keys:
        label = names.JOB_NAME_LABEL if key in _NAME_KEYS else names.NODE_RANK_LABEL
        return f"metadata.labels['{label}']" if path else label
    advice = f"use {names.JOB_NAME_LABEL}, or add the label to the template"
    draft.role.warn(f"the template's {field} uses {key}, which rtj's pods don't have: {advice}", near=key)
    return value


def _warn_about_hostnames(draft: Draft, container: Json) -> None:
    role = draft.role
    command = " ".join([*container.get("command", ()), *container.get("args", ())])
    text = "\n".join([command, *(each.get("value", "") for each in container.get("env", ()))])
    for match in _hostnames_in(text, draft):
        before = text[: match.start()]
        if container is not role.trainer:
            advice = "rtj starts no rank before all pods are up, so a wait for it can go"
        elif _OVERRIDDEN_FLAG.search(before) and TORCHRUN_CALL.search(before):
            advice = "delete that option of torchrun, which rtj overrides anyway"
        else:
            advice = "for the first pod, write $(MASTER_ADDR), and $(MASTER_PORT) for its port"
        role.warn(f"the host name {match[0]} won't resolve, since pods have no DNS names: {advice}", near=match[0])
    if parsing := _RANK_FROM_HOSTNAME.search(text):
        role.warn("a pod's host name no longer ends with its index: use $(PET_NODE_RANK)", near=parsing[0])


def _warn_about_unset_variables(draft: Draft, container: Json) -> None:
    is_trainer = container is draft.role.trainer
    texts = texts_in(container.get("volumeMounts") if is_trainer else container)
    own = {each.get("name") for each in container.get("env", ())}
    for match in (match for text in texts for match in _USE_OF_VARIABLE.finditer(text) if match[1] not in own):
        place = "a volume mount" if is_trainer else f"the container {container.get('name')}"
        draft.role.warn(
            f"{place} uses {match[1]}, which only the training command gets: "
            f"move that there, or read the pod's index from the label {names.NODE_RANK_LABEL}",
            near=match[0],
        )


def stale_references(document: Document, drafts: Sequence[Draft]) -> list[ManifestWarning]:
    """Return warnings for a document that passes through and refers to the old pods of one of `drafts`."""
    if not drafts or not isinstance(document.value, dict) or document.field("kind") == "CustomResourceDefinition":
        return []
    texts = list(texts_in({key: value for key, value in document.value.items() if key not in ("metadata", "status")}))
    return [
        ManifestWarning(
            document.file,
            document.line_with(words) or document.line_of(()),
            f"{document.title} passes through unchanged, but {problem}.",
        )
        for words, problem in _problems(texts, drafts)
    ]


def _problems(texts: Sequence[str], drafts: Sequence[Draft]) -> Iterator[tuple[str, str]]:
    everything = "\n".join(texts)
    for draft in drafts:
        # Another application's pods may well be called redis-master-0.
        for name in (each[0] for each in _hostnames_in(everything, draft) if each[0].startswith(draft.name)):
            yield name, f"the host name {name} won't resolve: in the job's pods, the first one is $MASTER_ADDR"
    if any(draft.name in texts for draft in drafts):
        for key in filter(_OPERATORS_KEY.fullmatch, texts):
            yield key, f"rtj's pods don't have {key}: use {names.JOB_NAME_LABEL} and {names.NODE_RANK_LABEL}"
