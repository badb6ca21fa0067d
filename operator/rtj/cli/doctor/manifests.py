"""Reads the files of `-f` as kubectl would send them, and has the checks that need only the manifest."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from rtj.api import names
from rtj.api.model import Json
from rtj.api.status import Phase
from rtj.cli import inputs
from rtj.cli.doctor.results import CheckResult, failed, warning
from rtj.cluster.jobs import Job
from rtj.convert import documents
from rtj.convert.documents import Document, Loader
from rtj.convert.yaml_limits import MAX_MEBIBYTES
from rtj.errors import RtjError
from rtj.manifests.validation import errors_at_apply, errors_in, warnings_about
from rtj.text import listing, sentence

_STDIN = "-"
_SUFFIXES = (".json", ".yaml", ".yml")
_SET_BY_THE_CLUSTER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields")
_TAG = "tag:yaml.org,2002:"


class _KubectlLoader(Loader):
    """Reads scalars as kubectl does. `rtj convert`'s loader would hide a number in place of a string."""

    bool_values = {**Loader.bool_values, "y": True, "n": False}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        pairs = super(Loader, self).construct_mapping(node, deep).items()
        return {str(key): value for key, value in pairs if value is not None}


_KubectlLoader.add_implicit_resolver(f"{_TAG}bool", re.compile(r"^[yYnN]$"), list("yYnN"))
_KubectlLoader.add_implicit_resolver(f"{_TAG}float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789"))


@dataclass(frozen=True)
class ManifestObject:
    """One object of the manifest: its YAML `document`, and the JSON `body` that kubectl would send."""

    document: Document
    body: Json

    @property
    def place(self) -> str:
        return f"{self.document.file}:{self.document.line_of(())}"


@dataclass(frozen=True)
class ManifestFiles:
    """The objects of all the files: the ResilientTrainingJobs, and the others that they may refer to."""

    jobs: list[ManifestObject]
    others: list[ManifestObject]


def read(files: Sequence[str]) -> ManifestFiles:
    return parse([documents.Source(name, _text_of(name, path)) for file in files for name, path in _sources(file)])


def parse(sources: Sequence[documents.Source]) -> ManifestFiles:
    try:
        found = [item for source in sources for document in documents.read(source) for item in document.items()]
    except documents.BadManifestError as error:
        raise RtjError(str(error).replace("rtj convert -", "rtj doctor -f -")) from None
    entries = [_manifest_object(each) for each in found if each.value is not None]
    jobs = [each for each in entries if _is_job(each.document)]
    if not jobs:
        kinds = list(dict.fromkeys(each.body["kind"] for each in entries))
        remedy = "`rtj convert` makes one of another operator's job" if "Job" in "".join(kinds) else "check the path"
        held = f"has only {listing(kinds)}" if kinds else "is empty"
        raise RtjError(f"There is no {names.KIND} in {listing([s.name for s in sources])}, which {held}: {remedy}.")
    return ManifestFiles(jobs, [each for each in entries if not _is_job(each.document)])


def _sources(file: str) -> Iterator[tuple[str, Path | None]]:
    if file == _STDIN:
        yield "stdin", None
    elif not Path(file).is_dir():
        yield file, Path(file)
    elif inside := sorted(each for each in Path(file).glob("*") if each.suffix in _SUFFIXES and each.is_file()):
        yield from ((str(each), each) for each in inside)
    else:
        raise RtjError(f"The folder {file} has no {listing(_SUFFIXES, 'or')} file: check the path.")


def _text_of(name: str, path: Path | None) -> str:
    try:
        return inputs.read_text(path, MAX_MEBIBYTES)
    except inputs.TooLongError as error:
        raise RtjError(f"{name} is {error}: check that it is a manifest, or split it.") from None
    except OSError as error:
        raise RtjError(f"Can't read {name} ({error.strerror}): check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RtjError(f"{name}:{line}: this is not UTF-8: save the file in that encoding.") from None


def _is_job(document: Document) -> bool:
    """Return whether the document is meant as a job, even with a misspelt kind or apiVersion, which a check reports."""
    is_ours = document.field("apiVersion").strip().lower().startswith(f"{names.GROUP}/")
    return is_ours or document.field("kind").strip().lower() == names.KIND.lower()


def _manifest_object(document: Document) -> ManifestObject:
    place = f"{document.file}:{document.line_of(())}"
    if not document.field("kind"):
        raise RtjError(f"{place}: this document has no kind: check its indentation, or remove it.")
    try:
        body = json.loads(json.dumps(yaml.load(document.text, _KubectlLoader), allow_nan=False))
    except (TypeError, ValueError, yaml.YAMLError):
        raise RtjError(f"{place}: this document holds a value that JSON can't: put that in quotes.") from None
    metadata = body.get("metadata", {})
    if not isinstance(metadata, dict) or not all(
        isinstance(metadata.get(key, ""), str) for key in ("name", "namespace")
    ):
        raise RtjError(f"{place}: metadata's name and namespace must be text: check its indentation, or use quotes.")
    body["metadata"] = {key: value for key, value in metadata.items() if key not in _SET_BY_THE_CLUSTER}
    body.pop("status", None)
    return ManifestObject(document, body)


def check_document(entry: ManifestObject, given_namespace: str | None) -> Iterator[CheckResult]:
    document, namespace = entry.document, entry.body["metadata"].get("namespace")
    for line, key in document.repeated_keys:
        yield warning(f"Line {line}: {key} is given again below, and only the last counts.", "Remove one of them.")
    for field, expected in (("apiVersion", names.API_VERSION), ("kind", names.KIND)):
        if document.field(field) != expected:
            yield failed(f"Its {field} is {document.field(field)!r}.", f"Write {field}: {expected}")
    if given_namespace and namespace and namespace != given_namespace:
        yield failed(f"It names the namespace {namespace}, and -n names {given_namespace}.", "Leave one of them out.")


def check_stored(stored: Json | None) -> Iterator[CheckResult]:
    """Warn if a finished job of the same name exists."""
    if (phase := (stored or {}).get("status", {}).get("phase")) in (Phase.SUCCEEDED, Phase.FAILED):
        message = f"The job of that name has {phase.lower()}, and applying this would not run it again."
        yield warning(message, "Delete that job first. Its checkpoints stay, and the new job resumes from them.")


def job_of(entry: ManifestObject, namespace: str, defaults: Json) -> Job:
    """Return the job as the operator would see it, with the chart's `defaults`."""
    metadata = entry.body["metadata"]
    name = metadata.get("name") or f"{metadata.get('generateName', '')}x"
    named = {**metadata, "name": name, "namespace": namespace}
    return Job.from_json({**entry.body, "metadata": named, "status": {"defaults": defaults}})


def check_spec(job: Job, reported: str) -> Iterator[CheckResult]:
    """Run the webhook's checks locally, in case it is down. Errors that are in the text `reported` are left out."""
    for error in (*errors_in(job), *errors_at_apply(job)):
        if error not in reported:
            yield failed(f"{error}.", "Correct the manifest.")
    for text in warnings_about(job.spec):
        if not text.startswith("spec.checkpoint.path"):  # `check_checkpoints` covers this
            problem, _, remedy = text.partition("; ")
            yield warning(f"{problem}.", sentence(remedy) or "Change or remove that.")


def describe_error(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"spec.{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"it lacks {error}" if isinstance(error, KeyError) else "a field of spec.template has the wrong type"
