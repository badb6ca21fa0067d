"""Node or workload, from the pattern of slowness across ranks. In doubt, the workload."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from statistics import median_low

from rtj.policy.stragglers.layouts import Layouts, Stage, lower_quartile
from rtj.policy.stragglers.verdict import Reason

_USUAL_MAX_STAGES = 16
# Whole layers split unevenly make a stage less than twice as heavy. The last also computes the logits and the loss.
_HEAVIEST_STAGE = math.log(1.8)
_HEAVIEST_LAST_STAGE = math.log(2.5)


class Pattern:
    """One level per rank. Those less than `margin` apart are alike, and twice that is the threshold."""

    def __init__(self, levels: Mapping[int, float], nodes: Mapping[int, str], margin: float) -> None:
        self._levels, self._nodes, self._margin = levels, nodes, margin
        self._layouts = Layouts(levels, nodes, unlike=1.5 * margin)
        self._fastest, self._last_rank = min(levels.values()), max(levels)
        self.typical = median_low(levels.values())
        by_node: dict[str, list[float]] = {}
        for rank, level in levels.items():
            by_node.setdefault(nodes[rank], []).append(level)
        self._node_levels = {node: lower_quartile(own) for node, own in by_node.items()}

    def explain_levels(self, doubts: Mapping[int, float]) -> dict[int, Reason]:
        """Why ranks are slower than the fastest. Noise could have moved each of them by its doubt."""
        reasons = {rank: self._explain_level(rank, doubt) for rank, doubt in doubts.items()}
        unexplained = [rank for rank in self._levels if reasons.get(rank) not in (Reason.STAGE, Reason.SHARED)]
        return reasons | dict.fromkeys(self._shared(unexplained, reasons, min_nodes=2), Reason.SHARED)

    def explain_changes(self, ranks: Iterable[int]) -> dict[int, Reason]:
        """Why ranks got slower. The levels are how much each rank did."""
        reasons = {}
        for rank in ranks:
            spread = (stage for stage in self._layouts.stages_of(rank) if stage.nodes > 1)
            in_stage = any(self._levels[rank] - stage.level < self._margin for stage in spread)
            reasons[rank] = Reason.STAGE if in_stage else Reason.GOT_SLOWER
        unexplained = [rank for rank in self._levels if reasons.get(rank) is not Reason.STAGE]
        reasons |= dict.fromkeys(self._shared(unexplained, reasons, min_nodes=3), Reason.SHARED)
        if len({self._nodes[rank] for rank, level in self._levels.items() if level > self._margin}) > 1:
            alone = [rank for rank, reason in reasons.items() if reason is Reason.GOT_SLOWER]
            reasons |= dict.fromkeys(alone, Reason.GOT_SLOWER_WITH_OTHERS)
        return reasons

    def _explain_level(self, rank: int, doubt: float) -> Reason:
        level = self._levels[rank]

        def accounts_for_it(peers: float) -> bool:
            lag = peers - self._fastest
            return lag > self._margin and level - peers < max(min(lag, 2 * self._margin), doubt)

        fills_node = level - self._node_levels[self._nodes[rank]] < self._margin
        could_be_stage = self._could_be_a_stage_alone(rank)
        for stage in self._layouts.stages_of(rank):
            if not accounts_for_it(stage.level):
                continue
            if stage.nodes > 1 or (not fills_node and (stage.is_last or stage.stages <= _USUAL_MAX_STAGES)):
                return Reason.STAGE
            could_be_stage = could_be_stage or self._could_fill_a_node(stage, self._nodes[rank])
        if accounts_for_it(self.typical):
            return Reason.SHARED
        return Reason.STAGE_OR_NODE if could_be_stage else Reason.STANDS_OUT

    def _could_fill_a_node(self, stage: Stage, node: str) -> bool:
        extra = max(stage.level, self._node_levels[node]) - self.typical
        if stage.is_last:
            return extra < _HEAVIEST_LAST_STAGE
        return stage.stages <= _USUAL_MAX_STAGES and extra < _HEAVIEST_STAGE

    def _could_be_a_stage_alone(self, rank: int) -> bool:
        """A pipeline with no other parallelism is rare, so only its likeliest slow stage is excused."""
        is_last_of_few = rank == self._last_rank and len(self._levels) <= _USUAL_MAX_STAGES
        return is_last_of_few and self._levels[rank] - self.typical < _HEAVIEST_STAGE

    def _shared(self, unexplained: list[int], asked: Mapping[int, Reason], min_nodes: int) -> list[int]:
        """Faults are rare and differ in size, so many nodes that are equally slow have a cause in common.

        This covers layouts that are no grid. With one rank to a node, many is 2 of 8, 3 of 16 or 17 of 1,024.
        In a job on one node, each rank counts as a node.
        """
        ranks = sorted(unexplained, key=self._levels.__getitem__)
        levels = [self._levels[rank] for rank in ranks]
        shared = []
        for rank, level in zip(ranks, levels, strict=True):
            if rank in asked:
                alike = range(bisect_left(levels, level - self._margin / 2), bisect_right(levels, level + self._margin))
                nodes: set[str | int] = set()
                for index in alike:
                    nodes.add(self._nodes[ranks[index]] if len(self._node_levels) > 1 else ranks[index])
                    if len(nodes) >= min_nodes and len(alike) * len(nodes) * 4 > len(self._levels):
                        shared.append(rank)
                        break
        return shared
