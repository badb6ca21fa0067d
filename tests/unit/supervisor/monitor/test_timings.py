"""Grouping the ranks' timed steps into intervals."""

import math

import pytest

from trainer_sidecar.protocol import wire
from trainer_sidecar.protocol.telemetry_file import (
    BUILT_IN_SECTIONS,
    HeartbeatRecord,
    RankCertainty,
    TelemetryFile,
    TimedStep,
    TimingMetadata,
)
from trainer_sidecar.protocol.timings import MAX_KERNELS, MAX_SECTIONS, Kernel, RankTimings, Timings
from trainer_sidecar.supervisor.monitor.ranks import TorchProcess
from trainer_sidecar.supervisor.monitor.timings import TimingAggregator, shrink_to_fit

FIRST_STEP_AT = 1003.0


class Pod:
    """Ranks 8 and 9. Times count from the end of the first step."""

    def __init__(self, folder):
        self.processes = [
            TorchProcess(
                0,
                rank,
                0,
                str(folder / str(rank)),
                HeartbeatRecord(RankCertainty.JOINED, rank, first_step_at=FIRST_STEP_AT),
            )
            for rank in (8, 9)
        ]
        self.files = [TelemetryFile(process.path) for process in self.processes]
        for file in self.files:
            file.set_timed(True)
        self._aggregator = TimingAggregator()

    def step(self, number, at, sections=(1, 2, 4, 8), disturbed=False, only=None):
        for file in self.files if only is None else [self.files[only]]:
            file.add_timed_step(TimedStep(number, FIRST_STEP_AT + at, disturbed, 20, sections))

    def advance(self, at, seconds=10):
        self._aggregator.advance(self.processes, FIRST_STEP_AT + at, seconds)
        self.timings = self._aggregator.newest
        return self.timings and (self.timings.first_step, self.timings.last_step)


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


def test_intervals_end_at_multiples_of_their_length_and_stay_until_the_next(pod):
    seen = {}
    for number in range(3, 40):
        pod.step(number, at=number - 1)
        seen[number - 0.5] = pod.advance(number - 0.5, seconds=10 if number < 25 else 3)
    assert [seen[at] for at in (9.5, 10.5, 19.5, 20.5)] == [None, (3, 11), (3, 11), (12, 21)]
    assert [seen[at] for at in (24.5, 27.5)] == [(22, 25), (26, 28)]
    assert pod.advance(40, seconds=0) is None


def test_compute_is_the_median_of_sums_and_a_section_counts_where_it_ran(pod):
    pod.files[0].publish(TimingMetadata((*BUILT_IN_SECTIONS, "rare", "never"), unreliable_reason="why"))
    pod.step(3, 1, (9, 1, 1, 1, math.nan))
    pod.step(4, 2, (1, 9, 1, 1, 5))
    pod.step(5, 3, (1, 1, 9, 1, math.nan))
    pod.advance(10)
    assert pod.timings.ranks[0] == RankTimings(8, 3, 20, 12, {**dict.fromkeys(BUILT_IN_SECTIONS, 1), "rare": 5})
    assert (pod.timings.ranks[1].rank, pod.timings.unreliable_reason) == (9, "why")


def test_an_interval_waits_for_a_step_of_every_rank(pod):
    pod.step(3, 25, only=0)
    assert pod.advance(30) is None
    pod.step(3, 25, only=1)  # a GPU's timings come late
    assert pod.advance(40) == (3, 3)


def test_a_step_that_ends_in_time_on_one_rank_only_goes_to_the_next_interval(pod):
    pod.step(3, 5)
    pod.step(4, 9.99, only=0)
    pod.step(4, 10.01, only=1)
    assert (pod.advance(10.5), pod.advance(20.5)) == ((3, 3), (4, 4))


def test_a_rank_that_is_not_timed_is_not_waited_for(pod):
    pod.step(3, 5, only=0)
    pod.files[1].set_timed(False)
    assert pod.advance(10) == (3, 3)


def test_disturbed_steps_count_only_if_there_are_no_others(pod):
    for number in range(3, 8):
        pod.step(number, number, (50 if number % 2 else 1, 2, 4, 8), disturbed=number % 2)
    pod.advance(10)
    assert (pod.timings.ranks[0].steps, pod.timings.ranks[0].compute_seconds) == (2, 15)

    spans = []
    for number in range(8, 11):
        pod.step(number, 10 * number - 65, disturbed=True)
        spans.append(pod.advance(10 * number - 60))
    assert spans == [(3, 7), (3, 7), (8, 10)]


def test_kernels_and_nvrxs_sections_are_in_the_interval_of_their_step_alone(pod):
    kernels = (Kernel("k", 1, 2),)
    pod.step(3, 5)
    pod.files[0].publish(TimingMetadata(kernels=kernels, kernels_step=4, forwarded={"nvrx/a": 3}, forwarded_step=4))
    seen = []
    for number in (4, 5, 6):
        pod.advance(10 * number - 30)
        seen.append((pod.timings.ranks[0].kernels, pod.timings.ranks[0].sections.get("nvrx/a")))
        pod.step(number, 10 * number - 25)
    assert seen == [((), None), (kernels, 3), ((), None)]


def test_the_steps_of_an_earlier_script_count_on(pod):
    pod.processes += [
        TorchProcess(0, 1, 0, "gone", HeartbeatRecord(RankCertainty.JOINED, rank, steps=100), alive=False)
        for rank in (8, 9)
    ]
    pod.step(3, 5)
    assert pod.advance(10) == (103, 103)


@pytest.mark.parametrize(("letter", "keeps_all_sections"), [("x", True), ("\N{ROCKET}", False)])
def test_64_ranks_fit_a_message_and_kernels_go_first(letter, keeps_all_sections):
    sections = {f"{number:02}" + letter * 62: 0.1234567 for number in range(MAX_SECTIONS)}
    kernels = (Kernel("0123456789", 1.2345e-05, 0.001234567),) * MAX_KERNELS
    timings = shrink_to_fit(
        Timings(1, 2, tuple(RankTimings(rank, 9, 1.5, 1.5, sections, kernels) for rank in range(64)))
    )
    assert len(wire.encode(timings)) <= wire.MAX_MESSAGE_BYTES / 2
    assert len(timings.ranks) == 64
    assert (timings.ranks[0].sections == sections) == bool(timings.ranks[0].kernels) == keeps_all_sections
