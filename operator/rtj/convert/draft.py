"""The ResilientTrainingJob that a kind's `translate` fills in, and the pod template that it gets.

Other operators have a template for each `Role`, such as Master and Worker, and rtj has one for all pods. So the role
with the most pods is kept, and the user is warned of each field in which another differs. The `Draft` holds that role,
the rest of the new spec, and what the later steps need to know about the source job.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from rtj.api import names
from rtj.api.model import Json
from rtj.api.names import KUEUE_QUEUE_LABEL
from rtj.api.units import ONE, amounts_in, requests_in
from rtj.convert.fields import Fields, present, shown, unshared

_VALUE = r"(?:=|\s+)(\S+)"
_RENDEZVOUS_OPTIONS = re.compile(rf"--(?:node[-_]rank|master[-_]addr|master[-_]port|rdzv[-_]endpoint){_VALUE}")
_NAMED = [{"name": str}]
ENV_SHAPE = [{"name": str, "value": str, "valueFrom": {"fieldRef": {"fieldPath": str}}}]
RESOURCES_SHAPE = {"limits": dict, "requests": dict}
_CONTAINER_SHAPE = {
    **dict.fromkeys(("name", "image"), str),
    **{key: {"tcpSocket": dict} for key in ("readinessProbe", "livenessProbe", "startupProbe")},
    "command": [str],
    "args": [str],
    "env": ENV_SHAPE,
    "envFrom": [dict],
    "resources": RESOURCES_SHAPE,
    "volumeMounts": [{"name": str, "mountPath": str, "subPathExpr": str}],
}
METADATA_SHAPE = {"labels": {"*": str}, "annotations": {"*": str}}
POD_SHAPE = {
    "containers": [_CONTAINER_SHAPE],
    "initContainers": [_CONTAINER_SHAPE],
    "volumes": _NAMED,
    "imagePullSecrets": _NAMED,
    "schedulingGates": _NAMED,
    "schedulerName": str,
}
TEMPLATE_SHAPE = {"metadata": METADATA_SHAPE, "spec": POD_SHAPE}
_ACCELERATOR = re.compile(r".*/(gpu|mig-.*|tpu|neuron.*|gaudi|i915)")
_MAX_DIFFERENCES_SHOWN = 8
_CONTEXT_SHOWN = 20
UNLIMITED_RESTARTS = 1_000_000
_WRITTEN_BY_THE_SERVER = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


def torchrun_option(command_line: str, name: str) -> str | None:
    """Return the value of torchrun's option `name`, such as `nproc-per-node`, spelled with `-` or `_`."""
    call = names.TORCHRUN_CALL.search(command_line)
    match = call and re.search(rf"--{name.replace('-', '[-_]')}{_VALUE}", command_line[call.end() :])
    return match[1].strip("\"';") if match else None


def _without_rendezvous_options(words: Sequence[str]) -> str:
    """Return the command without the options that differ between pods, which rtj overrides."""
    text = " ".join(word.strip() for word in words)
    return _RENDEZVOUS_OPTIONS.sub("", text) if names.TORCHRUN_CALL.search(text) else text


@dataclass
class Role:
    """A group of identical pods in the source job. `trainer_index` is that of the container that trains."""

    name: str
    pods: int
    template: Json
    trainer_index: int
    fields: Fields
    """The mapping of the source document that holds the template."""
    overlay: Fields | None = None
    """The mapping of another document that overrides parts of it, as a TrainJob does with its runtime."""

    @property
    def pod(self) -> Json:
        pod: Json = self.template["spec"]
        return pod

    @property
    def trainer(self) -> Json:
        trainer: Json = self.pod["containers"][self.trainer_index]
        return trainer

    @property
    def containers(self) -> list[Json]:
        return [*self.pod.get("initContainers", ()), *self.pod["containers"]]

    @property
    def words(self) -> list[str]:
        return [*self.trainer.get("command", ()), *self.trainer.get("args", ())]

    @property
    def command_line(self) -> str:
        """The command and args, one word to a line and without shell comments, for searching."""
        return "\n".join(re.sub(r"(?m)^\s*#.*", "", word) for word in self.words)

    @property
    def accelerators(self) -> int:
        return _accelerators_of(self.trainer)

    def variable(self, name: str) -> Json | None:
        return next((each for each in reversed(self.trainer.get("env", [])) if each.get("name") == name), None)

    def add_variable(self, name: str, value: str) -> None:
        """Set a variable unless the template does. It is put first, so that the others can refer to it."""
        if not self.variable(name):
            self.trainer.setdefault("env", []).insert(0, {"name": name, "value": value})

    def warn(self, message: str, near: str = "") -> None:
        """Add a warning, at the first line that contains `near`, or else at the template's."""
        for fields in (self.overlay, self.fields):
            if fields and near and (line := fields.document.line_with(near)):
                fields.warn_at_line(message, line)
                return
        fields = self.overlay or self.fields
        fields.warn_at_line(message, fields.document.line_of((*fields.path, "template")))


def read_role(name: str, pods: int, fields: Fields, usual_names: Sequence[str] = ()) -> Role:
    """Read the template in `fields`. `usual_names` are the other operator's names for the training container."""
    template = fields.take("template", TEMPLATE_SHAPE) or {}
    containers = template.get("spec", {}).get("containers")
    if not containers:
        fields.refuse("template", "needs spec.containers")
    if not all(each.get("name") for each in containers):
        fields.refuse("template", "has a container without a name")
    template["spec"].pop("restartPolicy", None)  # runPolicy replaces it
    if not template.get("metadata", True):
        del template["metadata"]
    given = [each["name"] for each in containers]
    named = [given.index(each) for each in (*usual_names, names.TRAINER_CONTAINER) if each in given]
    with_accelerators = [index for index, each in enumerate(containers) if _accelerators_of(each)]
    role = Role(name, pods, template, (named or with_accelerators or [0])[0], fields)
    if len(containers) > 1 and not named and len(with_accelerators) != 1:
        role.warn(f"the container {role.trainer['name']} is taken to train: if another does, name that one trainer")
    return role


def merge_roles(roles: Sequence[Role]) -> Role:
    """Return the role with the most pods, or the last of equals, after adding the other roles' pods to it."""
    main = max(reversed(roles), key=lambda role: role.pods)
    for other in roles:
        if other is not main and (found := differences(_comparable(other), _comparable(main))):
            other.warn(
                f"the templates of {other.name} and {main.name} differ, and all pods get that of {main.name}: "
                f"{described(found, other.name, main.name)}; add what {other.name} needs, "
                "and let the command choose by its rank"
            )
    main.pods = sum(role.pods for role in roles)
    return main


def differences(ours: Json, theirs: Json) -> list[tuple[str, Any, Any]]:
    """Return each path at which two templates differ, with both values."""
    return list(_differences({"metadata": {}} | ours, {"metadata": {}} | theirs, ""))


def described(found: Sequence[tuple[str, Any, Any]], our_name: str, their_name: str) -> str:
    """Describe `differences` for a warning."""

    def describe(path: str, ours: Any, theirs: Any) -> str:
        if ours is None or theirs is None:
            return f"only {their_name if ours is None else our_name} has {path}"
        if isinstance(ours, str) and isinstance(theirs, str):
            ours, theirs = _from_first_difference(ours, theirs)
        return f"{path} is {shown(ours)} in {our_name} and {shown(theirs)} in {their_name}"

    first, rest = found[:_MAX_DIFFERENCES_SHOWN], found[_MAX_DIFFERENCES_SHOWN:]
    return "; ".join([*(describe(*each) for each in first), *(f"{path} differs" for path, _, _ in rest)])


def _from_first_difference(ours: str, theirs: str) -> tuple[str, str]:
    """Drop a long common beginning, or two scripts would be cut off before the place where they differ."""
    same = next((index for index, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    start = (min(len(ours), len(theirs)) if same is None else same) - _CONTEXT_SHOWN
    return (f"...{ours[start:]}", f"...{theirs[start:]}") if start > _CONTEXT_SHOWN else (ours, theirs)


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if ours == theirs or (ours in (None, {}, []) and theirs in (None, {}, [])):
        return
    if isinstance(ours, dict) and isinstance(theirs, dict):
        if path.endswith((".limits", ".requests")) and amounts_in(ours) and amounts_in(ours) == amounts_in(theirs):
            return
        for key in {**ours, **theirs}:
            yield from _differences(ours.get(key), theirs.get(key), f"{path}.{key}".removeprefix("."))
    elif (our_items := _by_name(ours)) is not None and (their_items := _by_name(theirs)) is not None:
        for key in {**our_items, **their_items}:
            yield from _differences(our_items.get(key), their_items.get(key), f"{path}[{key}]")
    else:
        yield path, ours, theirs


def _by_name(items: Any) -> dict[str, Json] | None:
    if not isinstance(items, list | None) or not all(isinstance(each, dict) and "name" in each for each in items or ()):
        return None
    return {str(each.get("mountPath", each["name"])): each for each in items or ()}


def _comparable(role: Role) -> Json:
    """Return a copy of the template without what rtj replaces anyway."""
    template: Json = unshared(role.template)
    trainer = template["spec"]["containers"][role.trainer_index]
    trainer.pop("args", None)
    trainer |= {"name": names.TRAINER_CONTAINER, "command": _without_rendezvous_options(role.words)}
    return template


def _accelerators_of(container: Json) -> int:
    asked = requests_in(container.get("resources"))
    return max((amount // ONE for name, amount in asked.items() if _ACCELERATOR.fullmatch(name)), default=0)


@dataclass
class Draft:
    source: Fields
    metadata: Json
    role: Role = field(init=False)
    spec: Json = field(default_factory=dict)
    """The spec, without replicas, template and runPolicy."""
    run_policy: Json = field(default_factory=dict)
    fails_at_once: bool = False
    """Whether the source job never restarts, unless it gives a limit."""
    hostnames: str = ""
    """A regular expression for the DNS names of the source job's pods."""
    index_keys: set[str] = field(default_factory=set)
    """The labels and annotations whose value was the pod's node rank."""
    constants: dict[str, str] = field(default_factory=dict)
    """The labels and annotations that had one value for all pods, with that value."""
    extra_objects: list[Json] = field(default_factory=list)
    """Objects such as claims that the other operator would have created, to print beside the job."""

    @property
    def name(self) -> str:
        return str(self.metadata.get("name") or self.metadata["generateName"].rstrip("-"))

    @property
    def launcher(self) -> str | None:
        kind: str | None = self.spec.get("launcher", {}).get("kind")
        return kind

    @property
    def is_queued(self) -> bool:
        labels = {**self.metadata["labels"], **self.role.template.get("metadata", {}).get("labels", {})}
        return bool(labels.get(KUEUE_QUEUE_LABEL))

    def add_metadata(self, metadata: Fields) -> None:
        """Add labels and annotations, except those that the job already has."""
        metadata.ignore("creationTimestamp")
        for key in ("labels", "annotations"):
            self.metadata[key] = metadata.texts_by_name(key) | self.metadata[key]

    def allow_restarts(self, count: int | None, origin: str) -> None:
        """Raise `backoffLimit` to `count`, with a warning if the source has two different limits."""
        if count is None:
            return
        earlier = self.run_policy.get("backoffLimit", count)
        limit = self.run_policy["backoffLimit"] = min(max(earlier, count), UNLIMITED_RESTARTS)
        if earlier != count and min(earlier, count):
            self.role.warn(
                f"{origin} allows {count} restarts and the run policy {earlier}, but rtj has one limit: "
                f"change runPolicy.backoffLimit if {limit} is not what you want",
                near=origin,
            )

    def allow_resizing(self, key: str, value: object) -> bool:
        """Set `elasticPolicy` or `spares`, unless the job is in a Kueue queue. Return whether it was set."""
        if self.is_queued:
            self.role.warn(
                f"{key} is left out and the size is fixed, since Kueue admits a fixed number of pods: "
                f"to have it, remove the label {KUEUE_QUEUE_LABEL} and convert again",
                near=KUEUE_QUEUE_LABEL,
            )
        else:
            self.spec[key] = value
        return not self.is_queued

    def set_ranks_per_pod(self, fields: Fields, key: str) -> None:
        value = fields.values.get(key)
        if value == "cpu":
            fields.drop(key, "rtj doesn't count a node's CPUs, so set nprocPerNode to the number of ranks per pod")
        elif value in ("auto", "gpu", ""):
            fields.ignore(key)
        else:
            self.spec |= present(nprocPerNode=fields.number(key, least=1))

    def add_extra_object(self, api_version: str, kind: str, name: str, metadata: Json, spec: Json) -> None:
        metadata = present(name=name, namespace=self.metadata.get("namespace")) | metadata
        self.extra_objects.append({"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec})


def new_draft(source: Fields) -> Draft:
    """Start a draft from the metadata of `source`."""
    source.ignore("apiVersion", "kind", "status")
    fields = source.part("metadata")
    fields.ignore(*_WRITTEN_BY_THE_SERVER)
    fields.drop("ownerReferences", "if something else made this job, have it make the new kind instead")
    fields.drop("finalizers", "add them again only if their controllers know the new kind")
    name, prefix = fields.text("name"), fields.text("generateName")
    if not (name or prefix):
        fields.refuse("name", "is missing")
    if not name:
        fields.warn("generateName", "doesn't work with kubectl apply: use kubectl create, or give the job a name")
    metadata = present(name=name, generateName=None if name else prefix, namespace=fields.text("namespace"))
    metadata |= {key: fields.texts_by_name(key) for key in ("labels", "annotations")}
    metadata["annotations"].pop(_LAST_APPLIED, None)
    return Draft(source, metadata)
