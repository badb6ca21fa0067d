"""Measures what rtj costs without faults, against plain torchrun with a script that saves nothing."""

import statistics
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks.gauges import OPERATOR, cpu_seconds
from benchmarks.goodput.ways import MALLOC
from benchmarks.recovery.run import Run
from benchmarks.recovery.ways import STATIC_TORCHRUN, Rtj, Way
from benchmarks.tables import markdown
from rtj.api.names import SIDECAR_CONTAINER
from rtj.sandbox import Sandbox

_RANKS = 2  # one for each core of the smallest machine
_PLAIN = Way("plain", STATIC_TORCHRUN, pods=_RANKS)
# A twin can slow one rank more than the other. rtj judges that as ever, but is not to restart the job for it.
_OURS = Rtj("rtj", "torchrun", replicas=_RANKS, stragglers={"action": "Report"})
_PAIRS = 12  # pairs differ by some tenths of a percent
_WARM_UP_STEPS = 50  # past the early first save, which a job makes once
_SECONDS = 75.0


class _Step(NamedTuple):
    seconds: float
    cpu_seconds: float  # of a rank, with its threads


class _Pair(NamedTuple):
    plain: _Step
    ours: _Step
    snapshot_steps: str
    cores: tuple[float, float, float]


def compare(sandbox: Sandbox, model: str) -> str:
    pairs = [_measure(sandbox, model) for _ in range(_PAIRS)]
    headings = ["Plain step: CPU of a rank", "Added by rtj: time", "CPU", "Steps between snapshots"]
    headings += ["Cores: torchrun, a pod", "Supervisor and sidecar, a pod", "Operator"]
    row = [
        f"{statistics.fmean(pair.plain.cpu_seconds for pair in pairs):.3f} s",
        _with_margin([pair.ours.seconds / pair.plain.seconds - 1 for pair in pairs]),
        _with_margin([pair.ours.cpu_seconds / pair.plain.cpu_seconds - 1 for pair in pairs]),
        ", ".join(pair.snapshot_steps for pair in pairs),
        *(f"{statistics.fmean(each):.4f}" for each in zip(*(pair.cores for pair in pairs), strict=True)),
    ]
    return markdown(headings, [row])


def _with_margin(shares: Sequence[float]) -> str:
    margin = 2 * statistics.stdev(shares) / len(shares) ** 0.5
    return f"{statistics.fmean(shares):.2%} ± {margin:.2%} ({min(shares):.2%} to {max(shares):.2%})"


def _measure(sandbox: Sandbox, model: str) -> _Pair:
    script = f"../goodput/scripts/beside.py {model}"
    with (
        _PLAIN.running(sandbox, f"{script} plain", GLIBC_TUNABLES=MALLOC) as plain,
        _OURS.running(sandbox, f"{script} rtj", GLIBC_TUNABLES=MALLOC) as ours,
    ):
        gauges = (
            lambda: _beside_the_ranks(plain),
            lambda: _beside_the_ranks(ours),
            lambda: cpu_seconds(sandbox, *OPERATOR),
        )
        while min(len(run.lines("times-0")) for run in (plain, ours)) < _WARM_UP_STEPS:
            time.sleep(1)
        before, began = [gauge() for gauge in gauges], time.time()
        time.sleep(_SECONDS)
        ended = time.time()
        cores = [(gauge() - then) / (ended - began) for gauge, then in zip(gauges, before, strict=True)]
        fields = "--output=jsonpath={.status.attempt},{.status.snapshotSteps}"
        attempt, pace = ours.kubectl("get", "rtj", ours.name, fields).split(",")
        if attempt != "1":
            raise RuntimeError(f"{ours.name} has restarted, so this was no run without faults")
        without, with_rtj = (_mean_step(run, began, ended) for run in (plain, ours))
    pair = _Pair(without, with_rtj, pace, (cores[0] / _RANKS, cores[1] / _RANKS, cores[2]))
    print(f"  {pair}", file=sys.stderr)
    return pair


def _mean_step(run: Run, began: float, ended: float) -> _Step:
    of_ranks = []
    for rank in range(_RANKS):
        marks = (_Step(*map(float, line.split())) for line in run.lines(f"times-{rank}"))
        first, *later = (mark for mark in marks if began <= mark.seconds <= ended)
        of_ranks.append([(now - then) / len(later) for now, then in zip(later[-1], first, strict=True)])
    return _Step(*map(statistics.fmean, zip(*of_ranks, strict=True)))


def _beside_the_ranks(run: Run) -> float:
    """Return the CPU seconds of every container's main process: torchrun, or the supervisor and the sidecar."""
    names = "{range .items[*]}{.metadata.name} {.spec.initContainers[*].name} {.spec.containers[*].name};{end}"
    pods = [each.split() for each in run.kubectl("get", "pods", f"--output=jsonpath={names}").split(";")[:-1]]
    return sum(
        cpu_seconds(run.sandbox, f"--namespace={run.name}", pod, "-c", name, below_shell=name == SIDECAR_CONTAINER)
        for pod, *containers in pods
        for name in containers
    )
