from rtj.api.stragglers import StragglerPolicy
from rtj.policy.assessment import SlowRank, SlowReason, StragglerVerdict, Thresholds
from rtj.policy.stragglers.detector import SuspectHysteresis
from rtj.policy.stragglers.scorer import PodTimings, StragglerScorer
from trainer_sidecar.protocol.timings import Kernel, RankTimings, Timings


def assess(scorer, rounds, *ranks, unreliable=""):
    """Return the assessment after `rounds` equal rounds. Each rank is a dict of sections, and maybe of "kernels"."""
    entries = []
    for rank, own in enumerate(ranks):
        sections = {name: seconds for name, seconds in own.items() if name != "kernels"}
        compute = sum(sections.get(name, 0) for name in ("data", "forward"))
        timings = RankTimings(rank, 10, 2.0, compute, sections, own.get("kernels", ()))
        entries.append(PodTimings(f"node{rank}", rank, Timings(0, 0, (timings,), unreliable)))
    return [scorer.assess(1, entries, StragglerPolicy()) for _ in range(rounds)][-1]


def named(assessment):
    return [(slow.rank, slow.section) for slow in assessment.slow_ranks]


def test_a_wait_that_is_taken_for_work_blames_no_healthy_rank():
    scorer, healthy = StragglerScorer(), {"data": 0.1, "forward": 1.0}
    assess(scorer, 4, healthy, healthy, healthy)
    waiting = {"data": 1.1, "forward": 1.0}
    assert named(assess(scorer, 4, waiting, {"data": 0.1, "forward": 2.0}, waiting)) == []


def test_a_users_section_is_named_though_it_overlaps_others():
    scorer, healthy = StragglerScorer(), {"data": 0.5, "forward": 0.5, "augment": 0.1}
    assess(scorer, 4, healthy, healthy, healthy)
    assert named(assess(scorer, 2, healthy, {"data": 0.7, "forward": 0.5, "augment": 0.3}, healthy)) == [(1, "augment")]


def test_nvrxs_sections_are_scored_and_stay_in_view_but_name_nobody():
    scorer, plain = StragglerScorer(), {"forward": 1.0}
    ranks = [{"forward": 1.2 if rank else 1.0, "nvrx/step": 2.0 if rank else 1.0} for rank in (0, 1, 0)]
    assert named(assess(scorer, 6, *ranks)) == []
    worst = assess(scorer, 1, plain, plain, plain).sections[0]
    assert (worst.rank, worst.section, worst.relative) == (1, "nvrx/step", 0.5)


def test_kernels_name_a_slow_gpu_where_sections_include_waits_and_not_a_heavier_stage():
    def gpu(median, calls):
        return {
            "forward": 2.0,
            "kernels": (Kernel("gemm", median, median * calls), Kernel("norm", median / 10, median)),
        }

    assessment = assess(
        StragglerScorer(), 3, gpu(0.01, 50), gpu(0.02, 50), gpu(0.01, 90), gpu(0.01, 50), unreliable="compiled"
    )
    assert (named(assessment), assessment.unreliable_reason) == ([(1, "gpu")], "")
    assert (assessment.scores[0].rank, assessment.scores[0].relative) == (1, 0.5)


def test_unreliable_sections_name_no_rank_not_even_an_earlier_suspect():
    scorer, ranks = StragglerScorer(), [{"forward": seconds} for seconds in (1.0, 2.0, 1.0, 1.0)]
    assert named(assess(scorer, 6, *ranks)) == [(1, "forward")]

    for rounds in (1, 6):
        assessment = assess(scorer, rounds, *ranks, unreliable="a torch patch is missing")
        assert (named(assessment), assessment.scores) == ([], [])
        assert assessment.unreliable_reason == "a torch patch is missing"


def test_a_slow_rank_stays_named_through_a_round_that_lacks_its_pod():
    scorer, healthy = StragglerScorer(), {"forward": 1.0}
    assess(scorer, 4, healthy, healthy, healthy)
    assess(scorer, 2, healthy, healthy, {"forward": 2.0})
    assert named(assess(scorer, 1, healthy, healthy)) == [(2, "forward")]


def test_invalid_timings_name_no_rank():
    odd = {"data": -1.0, "forward": 0.0, "x" * 1000: 1.0, "kernels": (Kernel("k", 0.0, 0.0),)}
    many = {f"section-{number}": 1.0 for number in range(500)}
    assessment = assess(StragglerScorer(), 3, odd, many, {})
    assert named(assessment) == []
    assert len(assessment.sections) <= 16


def test_a_suspect_stays_one_while_the_evidence_is_weak_until_it_has_caught_up():
    hysteresis, thresholds = SuspectHysteresis(), Thresholds()
    named = StragglerVerdict(suspects=(SlowRank(2, "node2", "forward", SlowReason.STANDS_OUT, 0.5, 1.0, 1.0),))
    hysteresis.apply(named, {0: 1.0, 1: 1.0, 2: 2.0}, thresholds)
    assert hysteresis.apply(StragglerVerdict(), {0: 1.0, 1: 1.0, 2: 1.5}, thresholds) == named
    assert hysteresis.apply(StragglerVerdict(), {0: 1.0, 1: 1.0, 2: 1.3}, thresholds) == StragglerVerdict()
    hysteresis.apply(named, {0: 1.0, 1: 1.0, 2: 2.0}, thresholds)
    assert hysteresis.apply(StragglerVerdict(), {0: 1.0, 1: 1.0, 2: 2.0}, Thresholds(0.4, 0.4)) == StragglerVerdict()
