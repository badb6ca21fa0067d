"""The sets of ranks that could be doing the same work, when the job's parallel layout is not known.

Frameworks number ranks along a grid. Whatever the order of its axes, a rank's stage is `rank // width % stages`, where
`width` is the product of the axes inside the pipeline's. Every such grid is tried, and those that fit the timings
about as well as the best are kept. An uneven split along any other axis, such as experts, has the same form.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

_MAX_STAGES = 64


@dataclass(frozen=True)
class Stage:
    level: float
    """Three quarters of its ranks, and all of up to four, are at least this slow."""
    nodes: int
    stages: int
    is_last: bool


@dataclass(frozen=True)
class _Grid:
    width: int
    count: int
    stages: dict[int, Stage]
    misfits: int
    """Ranks that are unlike the rest of their stage."""


class Layouts:
    def __init__(self, levels: Mapping[int, float], nodes: Mapping[int, str], unlike: float) -> None:
        # A trace may hold one rank of each tensor-parallel group: 0, 4, 8 and so on.
        self._first = min(levels)
        self._stride = math.gcd(*(rank - self._first for rank in levels)) or 1
        self._places = {(rank - self._first) // self._stride: (levels[rank], nodes[rank]) for rank in levels}
        size = max(self._places) + 1
        grids = [
            self._grid(width, count, unlike)
            for count in range(2, _MAX_STAGES + 1)
            if size % count == 0
            for width in _divisors(size // count, up_to=len(levels))
        ]
        # The true grid may fit worse than the best one: by a faulty node's ranks, and by chance.
        slack = max(Counter(nodes.values()).values()) + len(levels) // 16
        best = min((grid.misfits for grid in grids if len(grid.stages) == grid.count), default=0)
        self._grids = [grid for grid in grids if grid.misfits <= best + slack]

    def stages_of(self, rank: int) -> Iterator[Stage]:
        """The rank's stage in each plausible grid, where that holds other ranks too."""
        place = (rank - self._first) // self._stride
        for grid in self._grids:
            if stage := grid.stages.get(place // grid.width % grid.count):
                yield stage

    def _grid(self, width: int, count: int, unlike: float) -> _Grid:
        members: defaultdict[int, list[tuple[float, str]]] = defaultdict(list)
        for place, member in self._places.items():
            members[place // width % count].append(member)
        stages, misfits = {}, 0
        for index, ranks in members.items():
            if len(ranks) > 1:
                levels, nodes = zip(*ranks, strict=True)
                stages[index] = Stage(lower_quartile(levels), len(set(nodes)), count, is_last=index == count - 1)
                centre = median_low(levels)
                misfits += sum(abs(level - centre) > unlike for level in levels)
        return _Grid(width, count, stages, misfits)


def lower_quartile(levels: Sequence[float]) -> float:
    return sorted(levels)[(len(levels) - 1) // 4]


def _divisors(number: int, up_to: int) -> list[int]:
    return [each for each in range(1, min(number, up_to) + 1) if number % each == 0]
