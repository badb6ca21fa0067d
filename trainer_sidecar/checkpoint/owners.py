"""Which job a checkpoint path belongs to, and which folder under it each of the job's trainings has. No I/O."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, TypeVar

OWNER_FILE = "owner.json"
MAX_BYTES = 16 << 20
_MOST_FORMER_JOBS = 100

Record = TypeVar("Record")


@dataclass(frozen=True)
class Start:
    """One start of one training: a `Training` block, or a framework's call of `fit` or `train`."""

    job: str = ""  # namespace/name; empty outside a job, as are the next two
    uid: str = ""
    attempt: str = ""
    stage: str = ""  # empty unless torchrun started the rank
    script: str = ""
    arguments: str = ""  # a digest of them
    ordinal: int = 1  # among its process's trainings on this path
    traits: str = ""  # see `callback.traits`


@dataclass(frozen=True)
class Entry:
    """One of the path's trainings, as it was last started."""

    number: int
    start: Start
    is_finished: bool = False


@dataclass(frozen=True)
class Owner:
    job: str = ""
    is_from_spec: bool = False  # the path is the job's `checkpoint.path`, and not the script's
    path: str = ""  # with `inode`, it tells the folder from a copy of it
    inode: int = 0
    former_uids: tuple[str, ...] = ()  # of the jobs whose path it was before
    entries: tuple[Entry, ...] = ()


def subfolder(number: int) -> str:
    return "" if number == 1 else f"training-{number}"


def refusal(owner: Owner, start: Start, is_from_spec: bool, is_copy: bool) -> str | None:
    """Why this job may not use the path, if it may not. Whether the owner's ranks are running is for `lease`."""
    if not start.job or owner.job in ("", start.job) or is_copy:
        return None
    if start.uid in owner.former_uids:
        return f"was taken over by the job {owner.job} while this one was not training"
    # The operator lets no two unfinished jobs of a namespace have one `checkpoint.path`.
    is_known_to_be_over = is_from_spec and owner.is_from_spec and _namespace(owner.job) == _namespace(start.job)
    if is_known_to_be_over or all(entry.is_finished for entry in owner.entries):
        return None
    return f"belongs to the job {owner.job}, which has not finished its training"


def find(owner: Owner, start: Start) -> Entry | None:
    """The training that `start` goes on with. A command runs its trainings in the same order each time."""
    ahead = [entry for entry in owner.entries if entry.start.ordinal >= start.ordinal and _is_free(entry, start)]
    free = [entry for entry in ahead if entry.start.ordinal == start.ordinal]
    same_script = [entry for entry in free if entry.start.script == start.script]
    same_call = [entry for entry in same_script if entry.start.arguments == start.arguments]
    # A script may have been renamed, but one that follows a finished script in the same command is another training.
    renamed = [entry for entry in free if not entry.is_finished or (start.job and entry.start.uid != start.uid)]
    if (found := next(iter(same_call + same_script + renamed), None)) is None:
        return None
    # The script may have skipped those that it had finished.
    later = [entry for entry in ahead if entry.start.ordinal > start.ordinal and _call(entry) == _call(found)]
    return max([found, *later], key=lambda entry: _likeness(entry.start, start))


def next_number(owner: Owner, start: Start) -> int:
    """The ordinal counts too, for a record that could not be written."""
    return max(start.ordinal, *(entry.number + 1 for entry in owner.entries), 1)


def origin(entry: Entry | None, start: Start) -> str | None:
    """Whose checkpoints a job would resume from, unless they are its own."""
    if entry is None or not start.job or not entry.start.job:
        return None
    if entry.start.job != start.job:
        return f"the job {entry.start.job}"
    return f"the script {entry.start.script}" if entry.is_finished and entry.start.script != start.script else None


def with_entry(owner: Owner, entry: Entry) -> Owner:
    """A run outside a job leaves the path to the job that has it."""
    start = entry.start
    earlier = next((each.start for each in owner.entries if each.number == entry.number), None)
    if earlier and not start.job:
        entry = replace(entry, start=replace(start, job=earlier.job, uid=earlier.uid, stage=earlier.stage))
    former = set(owner.former_uids)
    if start.job and start.job != owner.job:
        former |= {each.start.uid for each in owner.entries if each.start.job == owner.job} - {""}
    entries = sorted([entry, *(each for each in owner.entries if each.number != entry.number)], key=_number)
    uids = tuple(sorted(former)[:_MOST_FORMER_JOBS])
    return replace(owner, job=start.job or owner.job, former_uids=uids, entries=tuple(entries))


def encode(record: Any) -> bytes:
    return json.dumps(asdict(record), indent=1).encode() + b"\n"


def decode(text: bytes) -> Owner:
    """A damaged record is as good as none."""
    try:
        body = json.loads(text)
        entries = tuple(
            Entry(max(int(each["number"]), 1), plain_fields(Start, each["start"]), each["is_finished"] is True)
            for each in body["entries"]
        )
        return replace(plain_fields(Owner, body), former_uids=tuple(map(str, body["former_uids"])), entries=entries)
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        return Owner()


def plain_fields(kind: type[Record], body: Any) -> Record:
    """Read the fields that have the type of their default, and ignore all others."""
    defaults = {field.name: field.default for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: body[name] for name, each in defaults.items() if type(body.get(name)) is type(each)})


def _is_free(entry: Entry, start: Start) -> bool:
    """Whether it can't be an earlier training of the command that is running now."""
    earlier = entry.start
    if not start.uid or earlier.uid != start.uid:
        return True
    if earlier.stage != start.stage:
        return False
    is_retried = not entry.is_finished and (earlier.script, earlier.arguments) == (start.script, start.arguments)
    return earlier.attempt != start.attempt or is_retried


def _call(entry: Entry) -> tuple[str, str, str]:
    return entry.start.stage, entry.start.script, entry.start.arguments


def _likeness(one: Start, other: Start) -> list[bool]:
    return [ours == theirs for ours, theirs in zip(one.traits.split(), other.traits.split(), strict=False)]


def _namespace(job: str) -> str:
    return job.partition("/")[0]


def _number(entry: Entry) -> int:
    return entry.number
