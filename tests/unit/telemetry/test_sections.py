"""The section timer, on a simulated clock and GPU."""

import math
import subprocess
import sys
import threading

import pytest

from tests.unit.telemetry.rig import Rig
from trainer_sidecar import section
from trainer_sidecar.protocol.timings import MAX_SECTIONS
from trainer_sidecar.telemetry import timing_hooks


@pytest.fixture
def rig(tmp_path):
    return Rig(tmp_path)


@pytest.fixture
def gpu_rig(tmp_path):
    rig = Rig(tmp_path, on_gpu=True)
    rig.gpu.synchronize()
    return rig


def test_warm_up_and_waits_are_in_no_section(rig):
    rig.wait(100)
    rig.step(wait=200)
    assert rig.published() == [(315, 1, 2, 4, 8)]


def test_what_follows_backward_is_data_before_a_micro_batch_and_optimizer_before_the_update(rig):
    rig.passes()
    rig.passes()
    rig.idle(16)
    rig.update()
    rig.idle(32)  # `Training` ends a step with the loop's body
    rig.end_step()
    assert rig.published() == [(70, 34, 4, 8, 24)]


def test_a_closure_and_a_second_optimizer(rig):
    rig.idle(16)
    rig.timer.begin_update()
    rig.passes()
    rig.idle(8)
    rig.timer.end_update()
    rig.update(32)
    rig.end_step()
    assert rig.published() == [(63, 17, 2, 4, 40)]


def test_an_update_inside_backward_ends_the_step_with_backward(rig):
    rig.timer.begin_forward()
    rig.timer.begin_backward()
    rig.update()
    rig.end_step()
    rig.idle(4)
    rig.timer.end_backward(False)
    assert rig.published() == [(12, 0, 0, 12, 0)]


def test_saves_and_evaluation_with_its_loading_are_no_part_of_the_step(rig):
    for _ in range(3):
        rig.timer.begin_evaluation()
        rig.idle(100)
        rig.timer.end_evaluation()
        rig.idle(16)
    rig.timer.begin_excluded()
    rig.wait(100)
    rig.timer.end_excluded()
    rig.step()
    rig.step()
    assert [(step.is_disturbed, step.seconds) for step in rig.reader.new_timed_steps()] == [(True, 31), (False, 15)]


def test_a_snapshot_is_no_part_of_its_step_and_does_not_spoil_it(rig):
    rig.timer.begin_excluded(disturbs=False)
    rig.idle(100)
    rig.timer.end_excluded()
    rig.step()
    rig.step()
    assert [(step.is_disturbed, step.seconds) for step in rig.reader.new_timed_steps()] == [(False, 15), (False, 15)]


def test_a_named_section_overlaps_the_others_and_may_span_steps(rig):
    rig.step()
    index = rig.timer.begin_section("mine")
    rig.step(wait=100)
    rig.idle(16)
    rig.timer.end_section(index)
    rig.step()
    rig.step()
    assert rig.metadata().sections[4:] == ("mine",)
    assert [step.sections[4] for step in rig.reader.new_timed_steps()] == pytest.approx(
        [math.nan, 15, 16, math.nan], nan_ok=True
    )


def test_sections_past_the_limit_are_ignored_with_one_warning(rig, capsys):
    indices = [rig.timer.begin_section(f"s{number}") for number in range(MAX_SECTIONS)]
    rig.step()
    assert indices == [*range(4, MAX_SECTIONS), None, None, None, None]
    assert capsys.readouterr().err.count("not timed") == len(rig.published()) == 1


def test_another_threads_wait_is_not_the_ranks(rig):
    thread = threading.Thread(target=rig.wait, args=[16])
    thread.start()
    thread.join()
    rig.step()
    assert rig.published() == [(31, 17, 2, 4, 8)]


def test_with_many_marks_only_some_steps_are_timed_odd_and_even_alike(rig):
    for _ in range(400):
        for _ in range(100):
            rig.wait(0)
        rig.passes(0.01, 0.01, 0.01)
        rig.end_step()
    numbers = [step.number for step in rig.reader.new_timed_steps()]
    assert 20 <= len(numbers) <= 30
    assert 8 <= sum(number % 2 for number in numbers) <= len(numbers) - 8


def marks_of_timed_steps(rig, step_seconds, waits, report_seconds, steps):
    """Run `steps` steps on a GPU, after enough for the rate to settle. Return how many marks each timed one made."""
    rig.timer.publisher.report_seconds, marks = report_seconds, []
    for number in range(-100, steps):
        for _ in range(waits if rig.timer.timeline else 0):
            rig.wait(0)
        rig.passes(0, step_seconds / 2, step_seconds / 2)
        rig.update(0)
        rig.gpu.synchronize()
        if rig.timer.timeline and number >= 0:
            marks.append(len(rig.timer.timeline.stamps))
        rig.end_step()
    return marks


@pytest.mark.parametrize("report_seconds", [1, 10])
@pytest.mark.parametrize(("step_seconds", "waits"), [(0.01, 2), (0.05, 2), (0.1, 150), (0.6, 700), (8, 4500)])
def test_timing_takes_at_most_about_a_700th_of_a_gpu_jobs_time(gpu_rig, step_seconds, waits, report_seconds):
    """A mark costs the host about 15 µs on a GPU, and a timed step 150 µs more."""
    marks = marks_of_timed_steps(gpu_rig, step_seconds, waits, report_seconds, steps=400)
    assert 0 < sum(150e-6 + 15e-6 * each for each in marks) < 0.0017 * 400 * step_seconds


@pytest.mark.parametrize(("step_seconds", "waits", "per_report"), [(0.05, 2, 16), (0.5, 20, 16), (0.2, 150, 3)])
def test_a_report_from_a_gpu_has_the_steps_that_name_a_straggler_soonest(gpu_rig, step_seconds, waits, per_report):
    """The detector needs three reports, or two with three steps each."""
    marks = marks_of_timed_steps(gpu_rig, step_seconds, waits, report_seconds=10, steps=round(100 / step_seconds))
    assert len(marks) / 10 == pytest.approx(per_report, rel=0.1)


@pytest.mark.parametrize(("report_seconds", "timed"), [(0, 200), (4, 200), (40, 40)])
def test_no_more_steps_are_timed_than_a_report_needs(rig, report_seconds, timed):
    rig.timer.publisher.report_seconds = report_seconds
    for _ in range(200):
        rig.passes(0.1, 0.2, 0.2)
        rig.end_step()
    assert len(rig.reader.new_timed_steps()) == pytest.approx(timed, abs=2)


def test_one_short_step_does_not_stop_the_timing_of_long_ones(rig):
    rig.timer.publisher.report_seconds = 10
    for seconds in (0.001, *[1] * 10):
        rig.passes(0, seconds, seconds)
        rig.end_step()
    assert len(rig.reader.new_timed_steps()) >= 10


def test_a_slow_reader_gets_the_newest_steps(rig):
    for _ in range(1000):
        rig.step()
    numbers = [step.number for step in rig.reader.new_timed_steps()]
    assert numbers == list(range(1003 - len(numbers), 1003))


def test_an_error_ends_the_timing_and_nothing_else(gpu_rig, capsys):
    gpu_rig.gpu.is_capturing = True  # unknown to the timer, so that every event raises
    gpu_rig.step()
    gpu_rig.step()
    assert gpu_rig.reader.new_timed_steps() is None
    assert capsys.readouterr().err.count("no longer timed") == 1


def test_on_a_gpu_steps_appear_once_the_device_has_done_them(gpu_rig):
    gpu_rig.step()
    gpu_rig.step(wait=100)
    assert gpu_rig.published() == []

    gpu_rig.idle(1000)
    gpu_rig.timer.begin_forward()
    assert gpu_rig.published()[1:] == [(114, 0, 2, 4, 8)]  # the loader kept ahead of the device
    assert gpu_rig.gpu.synchronisations == 1


def test_on_a_gpu_data_is_the_time_that_the_device_starves_and_not_the_hosts_wait_for_it(gpu_rig):
    gpu_rig.step(wait=100)
    gpu_rig.gpu.synchronize()  # as in `loss.item()`
    gpu_rig.step(data=3)
    gpu_rig.step(data=20)
    gpu_rig.gpu.synchronize()
    gpu_rig.timer.begin_forward()
    assert [step[1] for step in gpu_rig.published()[1:]] == [3, 20 - 14]


def test_events_are_used_again(gpu_rig):
    for _ in range(50):
        gpu_rig.step()
        gpu_rig.gpu.synchronize()
    assert gpu_rig.gpu.events < 20


def test_no_event_is_touched_while_a_graph_is_captured(gpu_rig):
    gpu_rig.step()
    gpu_rig.timer.set_capturing(True)
    gpu_rig.gpu.is_capturing = True
    gpu_rig.step()
    gpu_rig.wait(1)
    gpu_rig.gpu.is_capturing = False
    gpu_rig.timer.set_capturing(False)
    for _ in range(3):
        gpu_rig.gpu.synchronize()
        gpu_rig.step()
    assert [step.number for step in gpu_rig.reader.new_timed_steps()] == [3, 6]
    assert gpu_rig.timer.has_captured_waits


@pytest.mark.parametrize("name", ["", " ", "x" * 65, "two\nlines", "forward", "gpu", "nvrx/mine", 7, None])
def test_a_bad_name_is_refused_even_outside_rtj(name):
    with pytest.raises((TypeError, ValueError), match="name"):
        section(name)


def test_outside_rtj_a_section_does_nothing_and_needs_no_torch():
    script = "import sys, trainer_sidecar\nwith trainer_sidecar.section('größe'): assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_off_touches_nothing_of_torch(monkeypatch):
    monkeypatch.setenv("RTJ_TIMING", "off")
    assert not timing_hooks.install(torch=None, timer=None)


def test_both_ends_of_each_wait_are_reported_also_in_a_step_that_is_not_timed(tmp_path):
    timer, ends = Rig(tmp_path, on_gpu=True).timer, []
    timer.on_wait = ends.append
    timer.drop_step()

    assert timer.begin_wait()
    assert not timer.begin_wait()  # within the first
    timer.end_wait()
    assert timer.begin_backward()
    timer.end_backward(was_waiting=timer.begin_wait())

    assert ends == [True, False, True, False]
