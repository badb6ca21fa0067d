"""The text of the HTML report."""

import html
import re

import pytest

from rtj.api.history import History, IncidentTotal
from rtj.api.status import IncidentKind, Phase
from rtj.report.html.page import summary_of
from rtj.report.html.record import JobRecord
from tests.unit.report import runs
from tests.unit.report.runs import START, condition, incident, page_of, running


def text_of(job, history=None):
    body = page_of(job, history).partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


def summary(job, **history):
    return summary_of(JobRecord.of(job, History(**history), START))


def test_the_top_says_what_happened_whose_fault_it_was_and_what_it_cost():
    top = text_of(*runs.small()).partition("Steps over time")[0]
    assert "Running at step 900 of 2,000" in top
    assert "3 incidents 1 crash, 1 preemption and 1 slow rank. 51 s without training, and 3 steps lost." in top
    assert "script 1 30 s" in top
    assert "3.2 GPU-hours lost, of 32.0 (10.0%)" in top


def test_incidents_are_counted_once_from_status_history_and_tally():
    incidents = [incident(10), incident(20, IncidentKind.HANG), incident(30)]
    earlier = [IncidentTotal(kind=IncidentKind.HANG, count=5, downtime_seconds=100)]
    told = summary(running(incidents=incidents[1:]), incidents=incidents[:2], earlier_incidents=earlier)
    assert (told.incidents, " ".join(told.kinds.split()), told.downtime) == (8, "6 hangs and 2 crashes", 190)


def test_many_nodes_share_a_row_that_names_the_one_that_failed_again():
    lost = [incident(time, IncidentKind.NODE_LOST, node=node) for time, node in enumerate("abcb")]
    nodes, script = summary(running(incidents=[*lost, incident(9)])).culprits
    assert (nodes.name, nodes.incidents, nodes.remark) == (
        "3 nodes",
        4,
        "Of the nodes, b was at fault most often: 2 times.",
    )
    assert script.anchor == "incident-5"


def test_a_full_status_without_a_history_may_hide_more_incidents():
    assert "20 incidents or more" in text_of(running(incidents=[incident(time) for time in range(20)]))


def test_hung_ranks_share_a_row_too():
    hangs = [incident(rank, IncidentKind.HANG, rank) for rank in range(30)]
    assert [each.name for each in summary(running(), incidents=hangs).culprits] == ["30 ranks"]


def test_a_failed_job_says_why():
    job = running(phase=Phase.FAILED, conditions=[condition("Failed", "It ran out of time.")])
    assert "gpt Failed Why It ran out of time." in text_of(job)
    assert "<code>kubectl delete rtj gpt -n research</code>" in page_of(job)


@pytest.mark.parametrize(
    ("case", "present", "absent"),
    [
        (runs.unseen, ["Not started", "rtj doctor"], "over time"),
        (runs.waiting, ["Not started yet", "9 are full", "It waited 1 h for nodes", "up to 24.0"], "Rank scores"),
        (runs.without_steps, ["Pods over time", "no steps", "no scores", "0.11 pod-hours", "no GPUs"], "GPU-hours"),
        (runs.without_history, ["No history", "the latest is assumed for", "0.50 3 node4 backward"], "Steps over"),
    ],
)
def test_what_is_missing_is_explained(case, present, absent):
    text = text_of(*case())
    assert [each for each in present if each not in text] == []
    assert absent not in text
    assert "None" not in text


def test_a_week_at_4096_ranks_stays_small_even_if_every_cell_differs():
    assert len(page_of(*runs.large(noise=50)).encode()) < 600_000
