"""Groups `status.seconds` by use, and converts the time to GPU-hours by the job's mean size."""

import itertools
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from rtj.api.spec import JobSpec
from rtj.report.html.record import JobRecord

_HOUR = 3600


class CostGroup(StrEnum):
    KEPT = "Training"
    FAULTS = "Faults and restarts"
    ROUTINE = "Starting and saving"
    WAITING = "Waiting for nodes"


# The group and the label of each field of status.seconds.
_USES = {
    "kept": (CostGroup.KEPT, "Steps that were kept"),
    "noticing": (CostGroup.FAULTS, "Noticing a fault"),
    "restarting": (CostGroup.FAULTS, "Restarting"),
    "loading": (CostGroup.FAULTS, "Loading state"),
    "redone": (CostGroup.FAULTS, "Steps that were lost"),
    "slowed": (CostGroup.FAULTS, "Held up by slow ranks"),
    "starting": (CostGroup.ROUTINE, "Starting"),
    "saving": (CostGroup.ROUTINE, "Saving"),
    "waiting": (CostGroup.WAITING, "Waiting for nodes"),
}
# Only these are counted. Other extended resources are network cards and the like.
_UNITS = {
    "nvidia.com/gpu": "GPU",
    "amd.com/gpu": "GPU",
    "gpu.intel.com/i915": "GPU",
    "gpu.intel.com/xe": "GPU",
    "google.com/tpu": "TPU",
    "aws.amazon.com/neuroncore": "Neuron core",
    "aws.amazon.com/neuron": "Neuron device",
}


class CostRow(NamedTuple):
    """The time and the device-hours of one use, or of one group of uses."""

    name: str
    group: CostGroup
    seconds: float
    share: float
    hours: float | None  # None while waiting, when the job may have held any part of its devices


@dataclass(frozen=True)
class Costs:
    """The figures of the section "Where the time went"."""

    unit: str  # "GPU", or "pod" for a job with no devices
    per_pod: int
    mean_pods: float
    is_size_known: bool
    uses: list[CostRow]
    groups: list[CostRow]
    # These three are listed apart, and don't count as lost.
    waiting_hours: float
    spare_hours: float
    missing_hours: float

    @property
    def seconds(self) -> float:
        return sum(each.seconds for each in self.uses)

    @property
    def hours(self) -> float:
        return sum(each.hours or 0.0 for each in self.uses)

    @property
    def losses(self) -> list[CostRow]:
        return [each for each in self.groups if each.group in (CostGroup.FAULTS, CostGroup.ROUTINE)]

    @property
    def lost_hours(self) -> float:
        return sum(each.hours or 0.0 for each in self.losses)


def costs_of(record: JobRecord) -> Costs | None:
    """Return None for a job whose time has not been counted."""
    spec = record.job.spec
    seconds = {name: max(record.seconds.get(name, 0.0), 0.0) for name in _USES}
    if not (total := sum(seconds.values())):
        return None
    unit, per_pod = devices_of(spec)
    measured = _mean_pods(record)
    pods = measured or (record.job.status.current.size if record.job.status.current else spec.replicas)

    def row(name: str, group: CostGroup, time: float) -> CostRow:
        hours = None if group is CostGroup.WAITING else time * pods * per_pod / _HOUR
        return CostRow(name, group, time, time / total, hours)

    uses = [row(name, group, seconds[field]) for field, (group, name) in _USES.items() if seconds[field]]
    groups = [
        row(group.value, group, sum(each.seconds for each in alike))
        for group, alike in itertools.groupby(uses, key=lambda each: each.group)
    ]
    hours_per_pod = (total - seconds["waiting"]) * per_pod / _HOUR
    return Costs(
        unit=unit,
        per_pod=per_pod,
        mean_pods=pods,
        is_size_known=measured is not None,
        uses=uses,
        groups=groups,
        # A job waits only while it lacks a pod of its smallest size.
        waiting_hours=seconds["waiting"] * (spec.sizes[0] - 1) * per_pod / _HOUR,
        spare_hours=spec.spares * hours_per_pod,
        missing_hours=max(spec.replicas - pods, 0) * hours_per_pod if spec.elastic_policy else 0.0,
    )


def devices_of(spec: JobSpec) -> tuple[str, int]:
    """Return the unit in which cost is counted, such as "GPU" or "pod", and how many of it a pod has."""
    for name, number in spec.devices.items():
        if unit := _UNITS.get(name) or ("GPU slice" if name.startswith("nvidia.com/mig-") else None):
            return unit, number
    return "pod", 1


def _mean_pods(record: JobRecord) -> float | None:
    """Return the mean number of training pods over the time when there were any, or None without a history."""
    pairs = itertools.pairwise(record.points)
    intervals = [(later.time - point.time, point.replicas) for point, later in pairs if point.replicas]
    seconds = sum(length for length, _ in intervals)
    return round(sum(length * pods for length, pods in intervals) / seconds, 6) if seconds else None
