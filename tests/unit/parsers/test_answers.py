"""What the commands read from an API server, or from whatever answers in its place."""

import json
from types import SimpleNamespace

from hypothesis import example, given
from hypothesis import strategies as st

from rtj.api.model import format_time
from rtj.api.status import Action, Incident, IncidentKind
from rtj.cli.logs import Backlog
from rtj.cli.pod_logs import PodLog
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod
from rtj.kube import errors
from rtj.report.incidents import explain
from rtj.report.job_view import JobView
from rtj.report.log_filter import LogEntry, LogQuery, PodLogFilter
from rtj.text import Line, safe
from tests.fuzzing import garbled, mutated, seeded, spliced
from tests.unit.cli.api_server import job, pod

BODY = pod("gpt-0-a", 0)
POD, CASE = Pod.from_json(BODY), JobView(Job.from_json(job(nprocPerNode=2)), 0, 0)
STATUS = {"message": 'User "ada" cannot get resource "pods"', "details": {"name": "gpt"}}
STAMPED = "2026-12-29T10:20:30.123456789+01:00 rtj: attempt 2: starting 2 rank(s) warm as node rank 1"


def read(lines):
    cluster = SimpleNamespace(within=lambda *parts: "", lines=lambda *arguments, **query: lines)
    return list(PodLog(cluster, POD, BODY).read())


@seeded(20)
@given(lines=st.lists(st.tuples(st.integers(0, 2**32), st.text(max_size=8)), max_size=4))
def test_log_lines_come_back_with_their_times(lines):
    assert read([f"{format_time(time)} {text}".encode() for time, text in lines]) == lines


@seeded(40)
@given(line=garbled(STAMPED, "9", "[rank1]: ", "\r").map(str.encode) | st.binary(), rank=st.sampled_from([None, 1]))
@example(line=b"2026-13-45T99:00:00Z the rest of an overlong line", rank=None)
@example(line=b"0001-01-01T00:00:00+23:00 another", rank=None)
def test_any_log_line_can_be_shown(line, rank):
    [(time, text)] = read([line])
    assert PodLogFilter(LogQuery(rank, timestamps=True), POD, CASE, 2).filter_line(time, text) or rank is not None


@seeded(20)
@given(logs=st.lists(st.lists(st.integers(0, 9), max_size=5), max_size=3), tail=st.integers(0, 6))
def test_a_tail_is_the_end_of_the_whole(logs, tail):
    whole, end = Backlog(-1), Backlog(tail)
    for backlog in (whole, end):
        for number, times in enumerate(logs):
            backlog.add(LogEntry(time, Line(f"{number}.{index}")) for index, time in enumerate(times))
    assert end.merged_with([]) == whole.merged_with([])[::-1][:tail][::-1]


@seeded(30)
@given(code=st.sampled_from([302, 403, 404, 500]), data=mutated(STATUS).map(json.dumps).map(str.encode) | st.binary())
@example(code=500, data=b"[" * 100_000)
@example(code=404, data=b'{"details": "none"}')
def test_any_refusal_becomes_one_line(code, data):
    assert "\n" not in str(errors.explain_response(code, data, "/api/v1/namespaces/n/pods", "server"))


@seeded(30)
@given(
    kind=st.sampled_from(IncidentKind),
    action=st.sampled_from(Action),
    message=spliced("Node ", ". ", "\n", "\r", "\x1b[2J", "ValueError: ", "2 pod(s)", " All ranks saved at step 3."),
)
def test_any_message_of_an_incident_is_explained_safely(kind, action, message):
    words = explain(Incident(time=0, kind=kind, action=action, message=message, exit_code=1))
    assert [text for text in vars(words).values() if safe(text) != text] == []
