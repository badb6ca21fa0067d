"""Converts each job in the input, and passes all other documents through.

A kind's `translate` fills in a `Draft`, and `_to_manifest` does what all kinds share. The result is checked with the
operator's own validation, so that the user is warned of anything that `kubectl apply` would refuse.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from rtj.api import names
from rtj.api.model import Json
from rtj.api.spec import MAX_RANKS_PER_POD, JobSpec
from rtj.cluster.jobs import Job
from rtj.convert import commands, documents, hyperpod_job, job_set, mpi_job, pytorch_job, references, train_job
from rtj.convert.documents import Document, Source, dump
from rtj.convert.draft import Draft, Role, new_draft
from rtj.convert.fields import Fields, ManifestWarning, texts_in
from rtj.manifests import validation

_TRAIN_JOB = "TrainJob"
_GROUPS = {
    "PyTorchJob": ("kubeflow.org",),
    "MPIJob": ("kubeflow.org",),
    _TRAIN_JOB: ("trainer.kubeflow.org", "kubeflow.org"),
    "JobSet": ("jobset.x-k8s.io",),
    "HyperPodPyTorchJob": ("sagemaker.amazonaws.com",),
}
_KINDS_IN_WORDS = " or ".join(", ".join(_GROUPS).rsplit(", ", 1))
_TRANSLATORS: dict[str, Callable[[Draft, Fields], None]] = {
    "PyTorchJob": pytorch_job.translate,
    "MPIJob": mpi_job.translate,
    "JobSet": job_set.translate,
    "HyperPodPyTorchJob": hyperpod_job.translate,
}
_ORDER = ("replicas", "nprocPerNode", "elasticPolicy", "spares", "suspend", "launcher", "runPolicy", "template")
_QUEUE_LABELS = (names.KUEUE_QUEUE_LABEL, names.KUEUE_PRIORITY_LABEL)
_ADVICE_BY_PREFIX = {
    "alpha.jobset.sigs.k8s.io/": "use pod affinity and anti-affinity in the template",
    "kueue.x-k8s.io/": "Kueue sees only the pods, so move it to the template's metadata",
    "sagemaker.amazonaws.com/": "rtj does its own restarting, so you can remove it",
}
_UNRENDERED = re.compile(r"\{\{-?\s*(\.Values|\.Release|\.Chart|include )[^}]*\}\}")
_DNS_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")


@dataclass(frozen=True)
class Conversion:
    text: str
    warnings: list[str]


@dataclass(frozen=True)
class _Result:
    draft: Draft
    texts: list[str]
    warnings: list[ManifestWarning]


def convert(sources: Sequence[Source]) -> Conversion:
    """Convert the jobs in `sources`. Raise BadManifestError for a document that is not YAML, or an invalid job."""
    everything = [each for source in sources for document in documents.read(source) for each in _unpacked(document)]
    jobs = [document for document in everything if _is_job(document)]
    runtimes = {job: train_job.runtime_of(job, everything) for job in jobs if _kind_of(job) == _TRAIN_JOB}
    results = {job: _convert_job(job, runtimes.get(job)) for job in jobs}
    drafts = [result.draft for result in results.values()]
    texts: list[str] = []
    found: list[ManifestWarning] = []
    for document in everything:
        if result := results.get(document):
            texts += result.texts
            found += result.warnings + _warn_of_same_name(result.draft, drafts)
        elif document not in runtimes.values():
            texts.append(document.text)
            found += _warn_of_passing_through(document) + references.stale_references(document, drafts)
    warnings = list(dict.fromkeys(map(str, found)))
    if not jobs:
        files = ", ".join(source.name for source in sources)
        warnings.append(f"{files}: warning: there is no {_KINDS_IN_WORDS} to convert.")
    return Conversion(documents.join(texts), warnings)


def _kind_of(document: Document) -> str | None:
    return next((kind for kind in _GROUPS if kind.lower() == document.field("kind").strip().lower()), None)


def _is_job(document: Document) -> bool:
    kind = _kind_of(document)
    return kind is not None and _group_of(document) in ("", *_GROUPS[kind])


def _group_of(document: Document) -> str:
    return document.field("apiVersion").rpartition("/")[0]


def _unpacked(document: Document) -> list[Document]:
    """Return the items of a List, or the List itself if it has nothing to convert."""
    items = document.items()
    matters = any(_kind_of(item) or item.field("kind") in train_job.RUNTIME_KINDS for item in items)
    return items if matters else [document]


def _convert_job(job: Document, runtime: Document | None) -> _Result:
    found: list[ManifestWarning] = []
    roots = [Fields(document, found, document.value) for document in (job, runtime) if document]
    draft, kind = new_draft(roots[0]), _kind_of(job)
    if kind in _TRANSLATORS:
        _TRANSLATORS[kind](draft, roots[0].part("spec"))
    else:
        train_job.translate(draft, roots[0].part("spec"), roots[1] if runtime else None)
    manifest = _to_manifest(draft)
    for root in roots:
        root.warn_about_leftovers()
        for line, key in root.document.repeated_keys:
            root.warn_at_line(f"{key} is given again below, and only the last one counts: remove one of them", line)
    origin = f"# Converted from the {' and the '.join(root.document.title for root in roots)}.\n"
    texts = [*map(dump, draft.extra_objects), job.leading_comments + origin + dump(manifest)]
    return _Result(draft, texts, sorted(found))


def _warn_of_same_name(draft: Draft, drafts: Sequence[Draft]) -> list[ManifestWarning]:
    """Warn if two new jobs have one name, which jobs of different kinds were allowed to share."""
    document, identity = draft.source.document, [draft.metadata.get(key) for key in ("name", "namespace")]
    first = next(each for each in drafts if [each.metadata.get(key) for key in ("name", "namespace")] == identity)
    if first is draft or "name" not in draft.metadata:
        return []
    message = f"{document.title}: the {first.source.document.title} gets the same kind and name: rename one of them."
    return [ManifestWarning(document.file, document.line_of(("metadata", "name")), message)]


def _warn_of_passing_through(document: Document) -> list[ManifestWarning]:
    if kind := _kind_of(document):
        problem = f"its apiVersion is not of {_GROUPS[kind][0]}; correct that to have it converted"
    elif document.field("kind") in train_job.RUNTIME_KINDS:
        problem = "no TrainJob of the input uses it; remove it if the cluster has no Kubeflow Trainer"
    elif "Job" in document.field("kind") and any(_group_of(document) in groups for groups in _GROUPS.values()):
        problem = f"only a {_KINDS_IN_WORDS} is converted; correct its kind, or leave it to its own operator"
    elif document.value is not None and not document.field("kind"):
        problem = "it has no kind, so kubectl apply will refuse it; check its indentation, or remove it"
    else:
        return []
    message = f"{document.title or 'a document'} passes through unchanged: {problem}."
    return [ManifestWarning(document.file, document.line_of(()), message)]


def _to_manifest(draft: Draft) -> Json:
    role = draft.role
    commands.read_torchrun_options(draft)
    references.rewrite_references(draft)
    commands.adapt_command(draft)
    _rename_trainer_container(role)
    _adapt_suspend(draft)
    _warn_about_metadata(draft)
    if draft.fails_at_once:
        draft.run_policy.setdefault("backoffLimit", 0)
    parts = {**draft.spec, "replicas": role.pods, "runPolicy": draft.run_policy, "template": role.template}
    spec = {key: parts[key] for key in sorted(parts, key=_ORDER.index) if parts[key]}
    for problem in _validation_errors(draft, spec):
        role.warn(f"kubectl apply will refuse the new job until this is put right: {problem}")
    metadata = {key: value for key, value in draft.metadata.items() if value}
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}
    if action := _UNRENDERED.search("\n".join(texts_in(manifest))):
        role.warn(f"{action[0]} is not filled in: convert the output of `helm template`", near=action[0])
    return manifest


def _rename_trainer_container(role: Role) -> None:
    """Of several containers, rtj runs the one named `trainer`. One that already has that name swaps with it."""
    if len(role.pod["containers"]) == 1 or role.trainer["name"] == names.TRAINER_CONTAINER:
        return
    renamed = {role.trainer["name"]: names.TRAINER_CONTAINER, names.TRAINER_CONTAINER: role.trainer["name"]}
    for container in role.containers:
        if container.get("name") in renamed:
            container["name"] = renamed[container["name"]]
    _rename_in_references(role.template, renamed)


def _rename_in_references(value: object, renamed: dict[str, str]) -> None:
    if isinstance(value, dict):
        for key in value.keys() & {"containerName", "kubectl.kubernetes.io/default-container"}:
            value[key] = renamed.get(str(value[key]), value[key])
    for child in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _rename_in_references(child, renamed)


def _adapt_suspend(draft: Draft) -> None:
    if draft.is_queued and draft.spec.pop("suspend", False):
        advice = "Kueue holds the pods instead, and would never resume the job; set it again to pause the job yourself"
        draft.role.warn(f"suspend is left out: {advice}", near="suspend")
    if any(each["kind"] == "Job" for each in draft.extra_objects):
        draft.spec["suspend"] = True


def _warn_about_metadata(draft: Draft) -> None:
    for key in [*draft.metadata["labels"], *draft.metadata["annotations"]]:
        for prefix, advice in _ADVICE_BY_PREFIX.items():
            if key.startswith(prefix) and key not in _QUEUE_LABELS:
                draft.role.warn(f"{key} has no effect on the new job: {advice}", near=key)


def _validation_errors(draft: Draft, spec: Json) -> list[str]:
    role, problems = draft.role, []
    if len(draft.name) > names.MAX_JOB_NAME_LENGTH or not _DNS_NAME.fullmatch(draft.name):
        problems.append(f"metadata.name must be at most {names.MAX_JOB_NAME_LENGTH} small letters, digits and dashes")
    if not 1 <= spec.get("nprocPerNode", 1) <= MAX_RANKS_PER_POD:
        problems.append(f"spec.nprocPerNode must be from 1 to {MAX_RANKS_PER_POD}")
    volumes = {each.get("name") for each in role.pod.get("volumes", ())}
    for container in role.containers:
        if not container.get("image"):
            problems.append(f"the container {container.get('name')} needs an image")
        mounted = (mount.get("name") for mount in container.get("volumeMounts", ()))
        problems += [f"the template needs a volume named {name}" for name in mounted if name not in volumes]
    try:
        job = Job("", draft.name, "", JobSpec.model_validate(spec), labels=draft.metadata["labels"])
    except ValidationError as error:
        return problems + [f"spec.{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()]
    for warning in validation.warnings_about(job.spec) if role.trainer.get("command") else ():
        role.warn(warning)
    return problems + validation.errors_in(job) + validation.errors_at_apply(job)
