"""How long ranks compute, and the straggler scores that the operator derives from that.

`Timings` travel in a pod's report. `Scores` come back in the first pod's desired state, for its log and its script.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from trainer_sidecar.protocol.wire import json_key

GPU_SECTION = "gpu"  # the operator's name for the score of a rank's kernels
MAX_SECTIONS = 15
MAX_SECTION_CHARACTERS = 64
MAX_KERNELS = 24  # for each rank, those that took longest, so that all of a pod's ranks fit one message


@dataclass(frozen=True)
class Kernel:
    """A GPU kernel that is not NCCL's."""

    key: str  # a short digest of its name, grid and block
    median_seconds: float
    total_seconds: float  # per step


@dataclass(frozen=True)
class RankTimings:
    """Medians over the steps of one interval. Warm-up, saves, evaluation and waits for other ranks are left out."""

    rank: int
    steps: int
    step_seconds: float  # the one figure that includes the waits
    compute_seconds: float
    sections: dict[str, float] = field(default_factory=dict)  # those of the user and of NVRx overlap the others
    kernels: tuple[Kernel, ...] = ()


@dataclass(frozen=True)
class Timings:
    """A pod's newest finished interval. Steps count from the attempt's start, so pods agree on their numbers."""

    first_step: int
    last_step: int
    ranks: tuple[RankTimings, ...]
    # If set, waits may have been counted as computing, and no straggler is named from the sections. It completes the
    # sentence "No slow rank can be named: ...".
    unreliable_reason: str = field(default="", metadata=json_key("blind"))


@dataclass(frozen=True)
class RankScore:
    """A rank's worst section. A score is None if it is switched off, or if some rank did not run the section."""

    rank: int
    node: str
    section: str
    relative: float | None = None
    individual: float | None = None


@dataclass(frozen=True)
class Scores:
    """One report of straggler scores. Each list begins with its most extreme rank."""

    attempt: int
    number: int
    worst: tuple[RankScore, ...] = ()
    best: tuple[RankScore, ...] = ()  # without those in `worst`
    suspects: tuple[int, ...] = ()  # the first few ranks that are persistently slow, with their node under suspicion
    workload: tuple[int, ...] = ()  # those that are slow because they have more work

    def metrics(self) -> dict[str, float]:
        """Return figures for an experiment's logger, under names that don't depend on the job's size."""
        metrics = {"stragglers/suspects": float(len(self.suspects))}
        for kind in ("relative", "individual"):
            known = [value for each in self.worst + self.best if (value := getattr(each, kind)) is not None]
            if known:
                metrics |= {f"stragglers/{kind}_min": min(known), f"stragglers/{kind}_max": max(known)}
        if self.worst:
            metrics["stragglers/worst_rank"] = float(self.worst[0].rank)
        return metrics
