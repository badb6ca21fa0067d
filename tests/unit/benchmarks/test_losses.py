import pytest

from benchmarks.goodput.losses import Fault, Loss, tally
from benchmarks.recovery.run import Step


def steps(first, last, start, seconds=1.0, share=1.0):
    return [Step(step, start + seconds * (step - first + 1), share) for step in range(first, last + 1)]


def test_pauses_steps_done_again_and_slow_steps_are_charged_to_their_faults():
    log = steps(1, 20, 0) + steps(18, 40, 25) + steps(41, 50, 48, seconds=2)

    result = tally(log, [Fault("kill", 20.5), Fault("slow", 48.5, slow_until=68)], begin=0, end=68)

    assert result.losses == [Loss("kill", 8, 3), Loss("slow", 10, 0)]
    assert (result.step_seconds, result.goodput) == (1, pytest.approx(49 / 67))


def test_a_way_that_never_recovers_loses_the_rest_of_the_run():
    result = tally(steps(1, 21, 0), [Fault("hang", 21.5)], begin=0, end=101)

    assert (result.losses, result.goodput) == ([Loss("hang", 80, 0)], pytest.approx(0.2))


def test_half_of_the_ranks_do_half_of_the_work_however_fast_they_step():
    log = steps(1, 30, 0) + steps(31, 50, 30, seconds=0.5, share=0.5) + steps(51, 60, 40)

    assert tally(log, [Fault("kill", 30.1)], begin=0, end=50).losses == [Loss("kill", 5, 0)]


def test_a_machine_that_drifts_costs_nothing_before_a_slow_node_or_after_the_job_has_left_it():
    log = steps(1, 100, 0, seconds=0.5) + steps(101, 130, 50) + steps(131, 135, 80, seconds=2)
    log += steps(136, 165, 90, seconds=1.25)

    assert tally(log, [Fault("slow", 80.5, slow_until=90)], begin=0, end=127.5).losses == [Loss("slow", 5, 0)]
