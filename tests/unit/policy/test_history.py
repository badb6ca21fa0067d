"""A job's history stays small, and keeps what a report needs."""

from itertools import pairwise

from rtj.api.history import MAX_BANDS, MAX_FRAMES, MAX_INCIDENTS, MAX_POINTS, NO_SCORE, History, ProgressPoint
from rtj.api.status import Incident, JobStatus
from rtj.policy.assessment import Assessment
from rtj.policy.history import extend, from_assessment, from_status
from trainer_sidecar.protocol.timings import RankScore

WEEK = 7 * 24 * 3600


def round_of(now, ranks, slow=None):
    scores = [RankScore(rank, f"n{rank}", "forward", 0.5 if rank == slow else 0.98, 1.2) for rank in range(ranks)]
    return from_assessment(Assessment(1, 1, 1, 1.0, scores=sorted(scores, key=lambda each: each.relative)), now)


def crash(time, **fields):
    return Incident(time=time, kind="Crash", action="Restart", **{"message": "Killed.", **fields})


def test_a_week_of_progress_keeps_its_ends_and_has_no_large_gap():
    history = History()
    for hour in range(0, WEEK, 3600):
        points = [ProgressPoint(time=hour + s, attempt=1, replicas=4, step=hour + s) for s in range(0, 3600, 60)]
        history = extend(history, History(points=points))

    times = [point.time for point in history.points]
    assert MAX_POINTS / 2 < len(times) <= MAX_POINTS
    assert (times[0], times[-1]) == (0, WEEK - 60)
    assert 0 < min(gaps := [b - a for a, b in pairwise(times)]) <= max(gaps) < WEEK / 200


def test_a_band_has_its_worst_rank_and_the_frame_names_it():
    [frame] = round_of(0, 4096, slow=4095).frames

    assert frame.scores == [98] * (MAX_BANDS - 1) + [50]
    assert (frame.ranks, frame.worst.rank, frame.worst.node) == (4096, 4095, "n4095")


def test_a_rank_is_scored_on_its_whole_step_where_that_is_known():
    scores = [RankScore(0, "n0", "data", 0.3, 0.02), RankScore(1, "n1", "backward", 0.4, 0.4)]
    [frame] = from_assessment(Assessment(1, 1, 1, 1.0, compute_seconds={0: 0.1, 1: 0.2}, scores=scores), 0).frames

    assert (frame.scores, frame.worst.rank, frame.worst.section) == ([100, 50], 1, "backward")


def test_a_rank_without_a_score_is_marked_so():
    scores = [RankScore(1, "n1", "forward", None, 0.9)]
    [frame] = from_assessment(Assessment(1, 1, 1, 1.0, node_ranks={0: 0, 1: 1, 2: 2}, scores=scores), 0).frames

    assert frame.scores == [NO_SCORE, 90, NO_SCORE]


def test_one_slow_round_still_shows_after_a_thousand_at_changing_sizes():
    history = History()
    for number in range(1000):
        history = extend(history, round_of(10 * number, 3 + number % 2, slow=2 if number == 100 else None))

    assert len(history.frames) <= MAX_FRAMES
    assert all(a.until < b.since for a, b in pairwise(history.frames))
    [slow] = [frame for frame in history.frames if 50 in frame.scores]
    assert slow.since <= 1000 <= slow.until
    assert (slow.scores, slow.worst.rank) == ([98, 98, 50, 98], 2)


def test_incidents_outlive_the_status_and_learn_what_they_cost():
    history, all_of_them = History(), []
    for number in range(MAX_INCIDENTS + 30):
        for cost in (None, 2.0):
            all_of_them[number:] = [crash(number + 0.1234567, downtime_seconds=cost)]
            history = extend(history, from_status(JobStatus(incidents=all_of_them[-20:]), number))

    assert history.incidents == all_of_them[30:]
    assert [(each.kind, each.count, each.downtime_seconds) for each in history.earlier_incidents] == [("Crash", 30, 60)]


def test_long_messages_never_outgrow_an_object():
    history = extend(History(), History(incidents=[crash(time, message="\U0001f4a5" * 3000) for time in range(200)]))

    assert len(history.model_dump_json().encode()) < 700_000
    assert len(history.incidents) + history.earlier_incidents[0].count == 200
    assert history.incidents[-1].time == 199
