"""From a draft to a manifest, with a warning for whatever `kubectl apply` would say about it."""

import re

from pydantic import ValidationError

from rtj.api import names, spec
from rtj.api.model import Json
from rtj.api.spec import MAX_RANKS_PER_POD, JobSpec
from rtj.cluster.jobs import Job
from rtj.convert import commands, references
from rtj.convert.draft import Draft
from rtj.convert.fields import texts_in
from rtj.convert.roles import Role
from rtj.manifests import validation

_ORDER = ("replicas", "nprocPerNode", "elasticPolicy", "spares", "suspend", "launcher", "runPolicy", "template")
_QUEUE_LABELS = (spec.KUEUE_QUEUE_LABEL, spec.KUEUE_PRIORITY_LABEL)
_ADVICE_BY_PREFIX = {
    "alpha.jobset.sigs.k8s.io/": "use pod affinity and anti-affinity in the template",
    "kueue.x-k8s.io/": "Kueue sees only the pods, so move it to the template's metadata",
    "sagemaker.amazonaws.com/": "rtj does its own restarting, so you can remove it",
}
_UNRENDERED = re.compile(r"\{\{-?\s*(\.Values|\.Release|\.Chart|include )[^}]*\}\}")
_DNS_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")


def finish(draft: Draft) -> Json:
    role = draft.role
    commands.read_torchrun_options(draft)
    references.rewire(draft)
    commands.settle(draft)
    _name_the_trainer(role)
    _settle_suspension(draft)
    _warn_about_metadata(draft)
    if draft.fails_at_once:
        draft.run_policy.setdefault("backoffLimit", 0)
    parts = {**draft.spec, "replicas": role.pods, "runPolicy": draft.run_policy, "template": role.template}
    spec = {key: parts[key] for key in sorted(parts, key=_ORDER.index) if parts[key]}
    for problem in _refusals(draft, spec):
        role.warn(f"kubectl apply will refuse the new job until this is put right: {problem}")
    metadata = {key: value for key, value in draft.metadata.items() if value}
    manifest = {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": metadata, "spec": spec}
    if action := _UNRENDERED.search("\n".join(texts_in(manifest))):
        role.warn(f"{action[0]} is not filled in: convert the output of `helm template`", near=action[0])
    return manifest


def _name_the_trainer(role: Role) -> None:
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


def _settle_suspension(draft: Draft) -> None:
    if draft.is_queued and draft.spec.pop("suspend", False):
        advice = "Kueue holds the pods instead, and would never resume the job; set it again to pause the job yourself"
        draft.role.warn(f"suspend is left out: {advice}", near="suspend")
    if any(each["kind"] == "Job" for each in draft.companions):
        draft.spec["suspend"] = True


def _warn_about_metadata(draft: Draft) -> None:
    for key in [*draft.metadata["labels"], *draft.metadata["annotations"]]:
        for prefix, advice in _ADVICE_BY_PREFIX.items():
            if key.startswith(prefix) and key not in _QUEUE_LABELS:
                draft.role.warn(f"{key} has no effect on the new job: {advice}", near=key)


def _refusals(draft: Draft, spec: Json) -> list[str]:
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
