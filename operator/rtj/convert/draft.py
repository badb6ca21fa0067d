"""The ResilientTrainingJob that a kind's `translate` fills in, with what the later steps need to know of the source."""

from dataclasses import dataclass, field

from rtj.api.model import Json
from rtj.api.spec import KUEUE_QUEUE_LABEL
from rtj.convert.fields import Fields, present
from rtj.convert.roles import Role

UNLIMITED_RESTARTS = 1_000_000
_WRITTEN_BY_THE_SERVER = (
    *("uid", "resourceVersion", "generation", "selfLink", "managedFields"),
    *("creationTimestamp", "deletionTimestamp", "deletionGracePeriodSeconds"),
)
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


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
