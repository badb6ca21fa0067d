import pickle
import random

import pytest

from rtj.policy.assessment import SlowReason, StragglerVerdict, Thresholds
from rtj.policy.stragglers.detector import RankInterval, StragglerDetector

SECTIONS = {"data": 0.002, "forward": 0.1, "backward": 0.2}


class Job:
    """Remembers every rank that was ever a suspect."""

    def __init__(self, ranks=8, per_node=1, steps=30, sections=None, **thresholds):
        self.detector = StragglerDetector(Thresholds(**thresholds))
        self.nodes = {rank: f"node-{rank // per_node}" for rank in range(ranks)}
        self.steps, self.sections = steps, sections or {"step": 0.3}
        self.random = random.Random(0)
        self.ever_suspected = set()

    def run(self, reports, factors=None, section="step"):
        """Multiplies the time of a section, by rank. Returns the reason for each slow rank."""
        for _ in range(reports):
            self.detector.observe({rank: self._report(rank, factors or {}, section) for rank in self.nodes})
            self.verdict = self.detector.verdict()
            self.ever_suspected |= {slow.rank for slow in self.verdict.suspects}
        return {slow.rank: slow.reason for slow in self.verdict.suspects + self.verdict.workload}

    def swap(self, one, other):
        self.nodes[one], self.nodes[other] = self.nodes[other], self.nodes[one]

    def _report(self, rank, factors, section):
        seconds = {name: each * self.random.uniform(0.98, 1.02) for name, each in self.sections.items()}
        seconds[section] *= factors.get(rank, 1)
        return RankInterval(self.nodes[rank], self.steps, seconds)


@pytest.mark.parametrize(("ranks", "per_node"), [(2, 1), (3, 1), (8, 8), (64, 8)])
@pytest.mark.parametrize(("healthy", "reason"), [(0, SlowReason.STANDS_OUT), (2, SlowReason.GOT_SLOWER)])
def test_half_speed_is_named_at_the_second_report(ranks, per_node, healthy, reason):
    for rank in (0, ranks - 1):
        job = Job(ranks, per_node)
        if healthy:
            job.run(healthy)
        assert job.run(1, {rank: 2}) == {}
        assert job.run(1, {rank: 2}) == {rank: reason}


def test_a_node_stays_blamed_until_it_recovers():
    job, slow = Job(16, 8), dict.fromkeys(range(8, 16), 1.6)
    job.run(4)
    assert job.run(80, slow) == dict.fromkeys(slow, SlowReason.GOT_SLOWER)
    assert job.run(2) == {}


def test_two_nodes_that_get_slower_are_suspects_but_not_proven():
    job = Job(16)
    job.run(4)
    assert job.run(2, {2: 2, 7: 2}) == dict.fromkeys((2, 7), SlowReason.GOT_SLOWER_WITH_OTHERS)


def test_a_rank_that_fades_slowly_is_found():
    job = Job()
    for report in range(100):
        found = job.run(1, {3: 1.007**report})
    assert found == {3: SlowReason.STANDS_OUT}


@pytest.mark.parametrize(("section", "factor"), [("data", 100), ("forward", 3), ("backward", 2)])
def test_the_section_is_named(section, factor):
    job = Job(sections=SECTIONS)
    job.run(3, section=section)
    job.run(2, {5: factor}, section)
    assert [(slow.rank, slow.node, slow.section) for slow in job.verdict.suspects] == [(5, "node-5", section)]


@pytest.mark.parametrize(("has_whole", "named"), [(True, [(1, "backward", SlowReason.GOT_SLOWER)]), (False, [])])
def test_a_slow_node_shows_in_the_whole_step_while_its_sections_are_too_noisy(has_whole, named):
    detector, chance = StragglerDetector(Thresholds()), random.Random(0)

    def report(rank, is_slow):
        forward = 0.12 if is_slow else chance.uniform(0.02, 0.18)
        seconds = {"forward": forward, "backward": (0.4 if is_slow else 0.2) - forward}
        return RankInterval(f"node-{rank}", 5, seconds, whole_seconds=sum(seconds.values()) if has_whole else None)

    for slow_rank in [None] * 20 + [1] * 2:
        assert detector.verdict().suspects == ()
        detector.observe({rank: report(rank, rank == slow_rank) for rank in range(3)})

    assert [(slow.rank, slow.section, slow.reason) for slow in detector.verdict().suspects] == named


def test_a_section_too_short_to_matter_is_ignored():
    assert Job(sections=SECTIONS).run(6, {5: 4}, "data") == {}


PASSING = {
    "one pause": lambda job, report: {3: 20} if report == 9 else {},
    "rotating": lambda job, report: {report % len(job.nodes): 3},
    "all alike": lambda job, report: dict.fromkeys(job.nodes, 3 if report > 9 else 1),
    "drift": lambda job, report: dict.fromkeys(job.nodes, 1 + report / 10),
    "warm-up": lambda job, report: {rank: job.random.uniform(1, 5) for rank in job.nodes if report == 0},
    "gc": lambda job, report: {rank: job.random.uniform(1.5, 3) for rank in job.nodes if job.random.random() < 0.1},
    "sequences": lambda job, report: {rank: job.random.lognormvariate(0, 0.3) for rank in job.nodes},
}


@pytest.mark.parametrize("ranks", [4, 32])
@pytest.mark.parametrize("kind", PASSING)
def test_a_transient_slowdown_is_never_suspected(kind, ranks):
    job = Job(ranks, steps=1)
    for report in range(30):
        found = job.run(1, PASSING[kind](job, report))
    assert (job.ever_suspected, found) == (set(), {})


def test_a_slow_rotation_is_learned_from_its_first_turn():
    job = Job()
    job.run(3)
    for rank in range(8):
        job.run(4, {rank: 2})
    assert job.ever_suspected == {0}


def test_a_rank_is_not_blamed_when_the_others_speed_up():
    job = Job(2, relative=None)
    job.run(4, {0: 2})
    assert job.run(6) == {}


@pytest.mark.parametrize("per_node", [1, 2, 8])
@pytest.mark.parametrize(("ranks", "width", "stages"), [(8, 2, 4), (8, 1, 4), (24, 2, 3), (32, 8, 4), (64, 4, 8)])
def test_a_heavy_stage_is_the_workload_wherever_it_lies(ranks, width, stages, per_node):
    for stage in range(stages):
        job = Job(ranks, per_node)
        heavy = {rank: 1.65 for rank in range(ranks) if rank // width % stages == stage}
        assert job.run(4, heavy).keys() == heavy.keys()
        assert not job.ever_suspected


def test_a_stage_that_gets_heavier_is_the_workload():
    job = Job()
    job.run(4)
    assert job.run(4, {2: 2, 3: 2}) == {2: SlowReason.STAGE, 3: SlowReason.STAGE}


@pytest.mark.parametrize(("ranks", "per_node"), [((1, 4), 1), ((0, 7), 1), ((3, 4), 8)])
def test_equally_slow_ranks_in_no_grid_are_the_workload(ranks, per_node):
    assert Job(8, per_node).run(4, dict.fromkeys(ranks, 1.6)) == dict.fromkeys(ranks, SlowReason.SHARED)


@pytest.mark.parametrize("rank", [2, 13])
def test_a_slow_rank_is_found_beside_and_inside_a_heavy_stage(rank):
    job, factors = Job(16), dict.fromkeys(range(12, 16), 1.6)
    job.run(4, factors | {rank: 2 * factors.get(rank, 1)})
    assert job.ever_suspected == {rank}


@pytest.mark.parametrize(("factor", "reason"), [(1.6, SlowReason.STAGE_OR_NODE), (2.2, SlowReason.STANDS_OUT)])
def test_a_node_that_could_be_a_stage_is_a_suspect_only_if_slower_than_any_stage(factor, reason):
    slow = dict.fromkeys(range(8, 16), factor)
    assert Job(32, 8).run(4, slow) == dict.fromkeys(slow, reason)


@pytest.mark.parametrize(("rank", "reason"), [(1, SlowReason.FOLLOWS_RANK), (2, SlowReason.STAYS_WITH_NODE)])
def test_a_swap_shows_whether_the_node_or_the_work_is_slow(rank, reason):
    job = Job(4)
    assert job.run(4, {1: 2}) == {1: SlowReason.STANDS_OUT}
    job.swap(1, 2)
    assert job.run(2, {rank: 2}) == {rank: reason}


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        (Thresholds(relative=None), {5: SlowReason.GOT_SLOWER}),
        (Thresholds(individual=None), {0: SlowReason.STANDS_OUT, 5: SlowReason.STANDS_OUT}),
        (Thresholds(None, None), {}),
        (Thresholds(0.3, 0.3), {}),
    ],
)
def test_thresholds_change_on_a_running_job(thresholds, expected):
    job = Job(16)
    job.run(4, {0: 2})
    job.detector.set_thresholds(thresholds)
    assert job.run(3, {0: 2, 5: 2}) == expected


def test_state_is_bounded():
    job, sizes = Job(4), []
    for report in range(400):
        job.detector.observe(
            {rank: RankInterval(f"node-{rank}", 9, {"step": 1.0, f"s{report}": 1.0}) for rank in range(4)}
        )
        if report in (199, 399):
            sizes.append(len(pickle.dumps(job.detector)))
    assert sizes[1] < 1.1 * sizes[0]


def test_empty_and_invalid_reports_are_harmless():
    detector = StragglerDetector(Thresholds())
    for seconds in ({}, {"step": float("nan")}, {"step": -1.0}, *[{"step": 0.0}] * 4):
        detector.observe({0: RankInterval("a", 9, seconds), 1: RankInterval("b", 9, seconds)})
        assert detector.verdict() == StragglerVerdict()
