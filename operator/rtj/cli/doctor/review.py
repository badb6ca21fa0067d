"""Checks of a job's manifest by itself."""

from collections.abc import Iterator

from pydantic import ValidationError

from rtj.api import names
from rtj.api.model import Json
from rtj.api.status import Phase
from rtj.cli.doctor.findings import Finding, failed, warning
from rtj.cli.doctor.manifests import Entry
from rtj.cluster.jobs import Job
from rtj.manifests.validation import errors_at_apply, errors_in, warnings_about
from rtj.text import sentence


def check_document(entry: Entry, given_namespace: str | None) -> Iterator[Finding]:
    document, namespace = entry.document, entry.body["metadata"].get("namespace")
    for line, key in document.repeated_keys:
        yield warning(f"Line {line}: {key} is given again below, and only the last counts.", "Remove one of them.")
    for field, right in (("apiVersion", names.API_VERSION), ("kind", names.KIND)):
        if document.field(field) != right:
            yield failed(f"Its {field} is {document.field(field)!r}.", f"Write {field}: {right}")
    if given_namespace and namespace and namespace != given_namespace:
        yield failed(f"It names the namespace {namespace}, and -n names {given_namespace}.", "Leave one of them out.")


def check_stored(stored: Json | None) -> Iterator[Finding]:
    if (phase := (stored or {}).get("status", {}).get("phase")) in (Phase.SUCCEEDED, Phase.FAILED):
        message = f"The job of that name has {phase.lower()}, and applying this would not run it again."
        yield warning(message, "Delete that first. Its checkpoints stay, and the new job goes on from them.")


def job_of(entry: Entry, namespace: str, defaults: Json) -> Job:
    metadata = entry.body["metadata"]
    name = metadata.get("name") or f"{metadata.get('generateName', '')}x"
    named = {**metadata, "name": name, "namespace": namespace}
    return Job.from_json({**entry.body, "metadata": named, "status": {"defaults": defaults}})


def check_spec(job: Job, said: str) -> Iterator[Finding]:
    """The webhook makes these checks too, if it is there. What it has `said` is not repeated."""
    for error in (*errors_in(job), *errors_at_apply(job)):
        if error not in said:
            yield failed(f"{error}.", "Correct the manifest.")
    for text in warnings_about(job.spec):
        if not text.startswith("spec.checkpoint.path"):  # that has a check of its own
            problem, _, remedy = text.partition("; ")
            yield warning(f"{problem}.", sentence(remedy) or "Change or remove that.")


def gist_of(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"spec.{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"it lacks {error}" if isinstance(error, KeyError) else "a field of spec.template has the wrong type"
