"""The soak's checks. Each is a pure function that returns its failures, or none if all is well."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

RESIZE_TOLERANCE = 1e-6  # as docs/training.md promises
_GROWTH_SHARE, _GROWTH_MIB = 0.05, 2.0
_FEWEST_SAMPLES = 12


class Commit(NamedTuple):
    time: float
    epoch: int
    step: int


class Resume(NamedTuple):
    time: float  # before it looked at the checkpoints
    step: int


class Sample(NamedTuple):
    time: float
    mib: float


class Life(NamedTuple):
    """The memory samples of one process in one role. A standby that becomes the leader is expected to grow."""

    role: str
    pod: str
    samples: list[Sample]

    @property
    def seconds(self) -> float:
        return self.samples[-1].time - self.samples[0].time


def wrong_weights(results: Sequence[Sequence[float]], reference: Sequence[float], resized: bool) -> list[str]:
    """`results` has the weights of every rank that ever got to the end."""
    if not results:
        return ["no rank reported its weights"]
    for weights in results:
        gaps = [abs(got - wanted) for got, wanted in zip(weights, reference, strict=True)]
        if resized and not all(gap <= RESIZE_TOLERANCE for gap in gaps):
            return [f"its weights are off by {max(gaps):.3g}, and a resize allows {RESIZE_TOLERANCE:g}"]
        if not resized and list(map(float.hex, weights)) != list(map(float.hex, reference)):
            return [f"its weights are off by {max(gaps):.3g}, and at a fixed size no bit may differ"]
    return []


def lost_checkpoints(commits: Iterable[Commit], claims: Mapping[int, float], resumes: Iterable[Resume]) -> list[str]:
    """Name each start that resumed from before a committed checkpoint, unless a later claim had fenced that one off."""
    binding = [
        commit
        for commit in commits
        if not any(epoch > commit.epoch and time < commit.time for epoch, time in claims.items())
    ]
    failures = []
    for resume in resumes:
        newest = max((commit.step for commit in binding if commit.time < resume.time), default=0)
        if resume.step < newest:
            failures.append(f"it resumed at step {resume.step}, after step {newest} was committed")
    return failures


def levels(life: Life) -> tuple[float, float] | None:
    """Return the median memory in the second quarter of a life and in the last. The first is for warming up."""
    if len(life.samples) < _FEWEST_SAMPLES:
        return None
    sizes, quarter = [sample.mib for sample in life.samples], len(life.samples) // 4
    return statistics.median(sizes[quarter : 2 * quarter]), statistics.median(sizes[-quarter:])


def growing_memory(lives: Sequence[Life], run_seconds: float) -> list[str]:
    failures = []
    if not any(life.role == "leader" and life.seconds >= run_seconds / 3 and levels(life) for life in lives):
        failures.append("no operator led for a third of the run, and for long enough to judge its memory")
    for life in lives:
        if (found := levels(life)) and found[1] - found[0] > max(_GROWTH_MIB, _GROWTH_SHARE * found[0]):
            failures.append(f"the {life.role} in {life.pod} grew from {found[0]:.1f} to {found[1]:.1f} MiB")
    return failures


def missing_faults(planned: Iterable[str], hit: Iterable[str]) -> list[str]:
    return [f"{count} of {kind} never hit" for kind, count in sorted((Counter(planned) - Counter(hit)).items())]
