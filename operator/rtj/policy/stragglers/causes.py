"""Decides from the pattern of slowness across ranks whether a slow rank's node or its workload is the cause.

In doubt it blames the workload, since leaving a healthy node costs a restart and gains nothing.

The job's parallel layout is not known, so `CandidateLayouts` infers which ranks could be doing the same work.
Frameworks number ranks along a grid. Whatever the order of its axes, a rank's pipeline stage is
`rank // width % stages`, where `width` is the product of the axes inside the pipeline's. Every such grid is tried, and
those that fit the timings about as well as the best are kept. An uneven split along another axis, such as experts, has
the same form. Times are given as levels, which `history` defines.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from rtj.policy.assessment import SlowReason

_MAX_STAGES = 64
_USUAL_MAX_STAGES = 16
# Whole layers split unevenly make a stage less than twice as heavy. The last also computes the logits and the loss.
_HEAVIEST_STAGE = math.log(1.8)
_HEAVIEST_LAST_STAGE = math.log(2.5)


@dataclass(frozen=True)
class PipelineStage:
    level: float
    """At least three quarters of its ranks are this slow, and all of them if it has four or fewer."""
    nodes: int
    """How many nodes its ranks are on."""
    stages: int
    """How many stages its grid has."""
    is_last: bool


@dataclass(frozen=True)
class _Grid:
    width: int
    count: int
    stages: dict[int, PipelineStage]
    misfits: int
    """How many ranks differ from the rest of their stage."""


class CandidateLayouts:
    """The grids of ranks that fit `levels`. A rank over `tolerance` from its stage's median counts as a misfit."""

    def __init__(self, levels: Mapping[int, float], nodes: Mapping[int, str], tolerance: float) -> None:
        # A trace may hold one rank of each tensor-parallel group: 0, 4, 8 and so on.
        self._first = min(levels)
        self._stride = math.gcd(*(rank - self._first for rank in levels)) or 1
        self._by_position = {(rank - self._first) // self._stride: (levels[rank], nodes[rank]) for rank in levels}
        size = max(self._by_position) + 1
        grids = [
            self._grid(width, count, tolerance)
            for count in range(2, _MAX_STAGES + 1)
            if size % count == 0
            for width in _divisors(size // count, up_to=len(levels))
        ]
        # The true grid may fit worse than the best one: by a faulty node's ranks, and by chance.
        slack = max(Counter(nodes.values()).values()) + len(levels) // 16
        best = min((grid.misfits for grid in grids if len(grid.stages) == grid.count), default=0)
        self._grids = [grid for grid in grids if grid.misfits <= best + slack]

    def stages_of(self, rank: int) -> Iterator[PipelineStage]:
        """Yield the rank's stage in each candidate grid, unless the rank is alone in it."""
        position = (rank - self._first) // self._stride
        for grid in self._grids:
            if stage := grid.stages.get(position // grid.width % grid.count):
                yield stage

    def _grid(self, width: int, count: int, tolerance: float) -> _Grid:
        members: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
        for position, member in self._by_position.items():
            members[position // width % count].append(member)
        stages, misfits = {}, 0
        for index, ranks in members.items():
            if len(ranks) > 1:
                levels, nodes = zip(*ranks, strict=True)
                stages[index] = PipelineStage(
                    lower_quartile(levels), len(set(nodes)), count, is_last=index == count - 1
                )
                centre = median_low(levels)
                misfits += sum(abs(level - centre) > tolerance for level in levels)
        return _Grid(width, count, stages, misfits)


def lower_quartile(levels: Sequence[float]) -> float:
    return sorted(levels)[(len(levels) - 1) // 4]


def _divisors(number: int, up_to: int) -> list[int]:
    return [each for each in range(1, min(number, up_to) + 1) if number % each == 0]


class SlownessPattern:
    """Explains slow ranks from one level per rank. Levels within `margin`, half the threshold, count as equal."""

    def __init__(self, levels: Mapping[int, float], nodes: Mapping[int, str], margin: float) -> None:
        self._levels, self._nodes, self._margin = levels, nodes, margin
        self._layouts = CandidateLayouts(levels, nodes, tolerance=1.5 * margin)
        self._fastest, self._last_rank = min(levels.values()), max(levels)
        self.typical = median_low(levels.values())
        by_node: dict[str, list[float]] = {}
        for rank, level in levels.items():
            by_node.setdefault(nodes[rank], []).append(level)
        self._node_levels = {node: lower_quartile(own) for node, own in by_node.items()}

    def explain_levels(self, uncertainties: Mapping[int, float]) -> dict[int, SlowReason]:
        """Return why each given rank is slower than the fastest. Noise may have moved it by its uncertainty."""
        reasons = {rank: self._explain_level(rank, uncertainty) for rank, uncertainty in uncertainties.items()}
        unexplained = [rank for rank in self._levels if reasons.get(rank) not in (SlowReason.STAGE, SlowReason.SHARED)]
        return reasons | dict.fromkeys(self._shared(unexplained, reasons, min_nodes=2), SlowReason.SHARED)

    def explain_changes(self, ranks: Iterable[int]) -> dict[int, SlowReason]:
        """Return why each of `ranks` got slower. For this, the levels must be each rank's change."""
        reasons = {}
        for rank in ranks:
            spread = (stage for stage in self._layouts.stages_of(rank) if stage.nodes > 1)
            in_stage = any(self._levels[rank] - stage.level < self._margin for stage in spread)
            reasons[rank] = SlowReason.STAGE if in_stage else SlowReason.GOT_SLOWER
        unexplained = [rank for rank in self._levels if reasons.get(rank) is not SlowReason.STAGE]
        reasons |= dict.fromkeys(self._shared(unexplained, reasons, min_nodes=3), SlowReason.SHARED)
        if len({self._nodes[rank] for rank, level in self._levels.items() if level > self._margin}) > 1:
            alone = [rank for rank, reason in reasons.items() if reason is SlowReason.GOT_SLOWER]
            reasons |= dict.fromkeys(alone, SlowReason.GOT_SLOWER_WITH_OTHERS)
        return reasons

    def _explain_level(self, rank: int, uncertainty: float) -> SlowReason:
        level = self._levels[rank]

        def is_explained_by(peers: float) -> bool:
            lag = peers - self._fastest
            return lag > self._margin and level - peers < max(min(lag, 2 * self._margin), uncertainty)

        fills_node = level - self._node_levels[self._nodes[rank]] < self._margin
        could_be_stage = self._could_be_a_stage_alone(rank)
        for stage in self._layouts.stages_of(rank):
            if not is_explained_by(stage.level):
                continue
            if stage.nodes > 1 or (not fills_node and (stage.is_last or stage.stages <= _USUAL_MAX_STAGES)):
                return SlowReason.STAGE
            could_be_stage = could_be_stage or self._could_fill_a_node(stage, self._nodes[rank])
        if is_explained_by(self.typical):
            return SlowReason.SHARED
        return SlowReason.STAGE_OR_NODE if could_be_stage else SlowReason.STANDS_OUT

    def _could_fill_a_node(self, stage: PipelineStage, node: str) -> bool:
        extra = max(stage.level, self._node_levels[node]) - self.typical
        if stage.is_last:
            return extra < _HEAVIEST_LAST_STAGE
        return stage.stages <= _USUAL_MAX_STAGES and extra < _HEAVIEST_STAGE

    def _could_be_a_stage_alone(self, rank: int) -> bool:
        """A pure pipeline is rare, so a single rank counts as a stage only if it is the last."""
        is_last_of_few = rank == self._last_rank and len(self._levels) <= _USUAL_MAX_STAGES
        return is_last_of_few and self._levels[rank] - self.typical < _HEAVIEST_STAGE

    def _shared(self, unexplained: list[int], slow: Mapping[int, SlowReason], min_nodes: int) -> list[int]:
        """Return those `slow` ranks whose level many other nodes share.

        Faults are rare and differ in size, so such nodes have a common cause. This covers layouts that are not grids.
        With one rank to a node, many is 2 of 8, 3 of 16 or 17 of 1,024. In a job on one node, each rank counts as a
        node.
        """
        ranks = sorted(unexplained, key=self._levels.__getitem__)
        levels = [self._levels[rank] for rank in ranks]
        shared = []
        for rank, level in zip(ranks, levels, strict=True):
            if rank in slow:
                alike = range(bisect_left(levels, level - self._margin / 2), bisect_right(levels, level + self._margin))
                nodes: set[str | int] = set()
                for index in alike:
                    nodes.add(self._nodes[ranks[index]] if len(self._node_levels) > 1 else ranks[index])
                    if len(nodes) >= min_nodes and len(alike) * len(nodes) * 4 > len(self._levels):
                        shared.append(rank)
                        break
        return shared
