"""The geometry of the report's charts."""

import itertools

import pytest

from rtj.api.history import NO_SCORE, History
from rtj.report.html import charts, formats
from rtj.report.html.charts import Scale, heat_map_of, lowest_scores, timeline_of
from rtj.report.html.record import JobRecord
from tests.unit.report.runs import START, frame, incident, point, running

TIMES = Scale(START, START + 1000)


def record_of(job=None, **history):
    return JobRecord.of(job or running(1000), History(**history), START)


def test_the_curve_falls_back_with_lost_steps_and_goes_on_to_the_status():
    points = [point(0, step=0), point(400, step=80), point(450, step=80), point(500, step=80), point(600, step=60)]
    steps = timeline_of(record_of(running(1000, step=100), points=points), TIMES).steps
    assert steps.line == "M0,100 40,20 50,20 60,40 100,0"


def test_the_size_is_drawn_only_if_it_changed_or_there_are_no_steps():
    assert timeline_of(record_of(points=[point(0, 4, 0), point(500, 4, 9)]), TIMES).pods is None
    assert timeline_of(record_of(points=[point(0, 4)]), TIMES).pods
    pods = timeline_of(record_of(points=[point(0, 4, 0), point(500, 2, 9), point(1000, 2, 12)]), TIMES).pods
    assert pods.line == "M0,0 50,0 50,50 100,50"


def test_incidents_that_are_close_share_a_mark_and_more_do_on_a_narrow_screen():
    [lane] = timeline_of(record_of(incidents=[incident(after) for after in (100, 110, 170, 900)]), TIMES).lanes
    marks = {width: [(each.place, each.size, each.anchor) for each in all_] for width, all_ in lane.marks.items()}
    assert marks["wide"] == [(10, 2, "incident-1"), (17, 1, "incident-3"), (90, 1, "incident-4")]
    assert marks["narrow"] == [(10, 3, "incident-1"), (90, 1, "incident-4")]


def test_a_band_is_drawn_over_its_ranks_and_one_without_a_score_is_blank():
    heat = heat_map_of(record_of(frames=[frame(110, 200, [95, 99, 40, NO_SCORE], ranks=10)]), TIMES)
    assert heat.paths == {5: "M100 0H200V5H100", 1: "M100 5H200V8H100"}
    assert heat.ranks_per_row == 3


def test_frames_touch_unless_some_are_missing():
    frames = [frame(time, time, [100]) for time in (110, 122, 500)]
    assert heat_map_of(record_of(frames=frames), TIMES).paths == {5: "M100 0H110V1H100M110 0H122V1H110M490 0H500V1H490"}


def test_one_round_in_a_long_run_still_shows():
    heat = heat_map_of(record_of(frames=[frame(0, 0, [10])]), Scale(START, START + 10**6))
    assert heat.paths == {0: "M0 0H3V1H0"}


def test_each_rank_is_listed_once_with_its_lowest_score():
    frames = [frame(10, 10, [100, 60]), frame(20, 20, [100, 40]), frame(30, 30, [50, 100])]
    assert [(each.score.rank, each.value) for each in lowest_scores(record_of(frames=frames))] == [(1, 0.4), (0, 0.5)]


@pytest.mark.parametrize("width", charts.WIDTHS)
def test_a_run_of_any_length_has_a_few_distinct_times(width):
    for power, offset in itertools.product(range(2, 46), (0.0, 1234.5)):
        ticks = charts.time_ticks(Scale(START + offset, START + offset + 1.5**power), width.most_ticks)
        assert 1 <= len(ticks) <= width.most_ticks
        assert all(one.label != other.label for one, other in itertools.pairwise(ticks))


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [(0, 0, "0 1"), (7, 7, "7 8"), (9100, 9420, "9,100 9,200 9,300 9,400 9,500"), (3, 28 * 10**6, "0 10M 20M 30M")],
)
def test_steps_are_labelled_with_round_numbers(low, high, labels):
    assert [tick.label for tick in charts.count_axis(low, high, most=5)[1]] == labels.split()


def test_amounts_keep_their_significant_digits():
    numbers = (0, 1e-6, 0.0042, 0.4, 0.999, 3.14, 54490.2)
    assert list(map(formats.amount, numbers)) == ["0", "<0.0001", "0.0042", "0.40", "1.0", "3.1", "54,490"]
