import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from rtj.api.history import History
from tests.unit.cli.api_server import job, pod
from tests.unit.policy.simulation import Simulation
from tests.waiting import wait_for

JOBS = "resilienttrainingjobs"
HOSTILE = "ValueError: \x1b]0;title\x07\x1b[2J[bold]x[/bold] \u202etxt\x9b"


@pytest.fixture
def sim():
    sim = Simulation.training()
    sim.exit(sim.pod(1), 1, HOSTILE)
    sim.reconcile()
    sim.step(12)
    return sim


def watches(server):
    return sum("watch" in request.query for request in server.requests)


def test_the_list_is_read_in_pages(server, rtj, sim):
    server.page_size = 2
    for number in range(5):
        server.put(JOBS, job(f"job{number}", "team", sim.status))
    assert "no jobs in the namespace default" in rtj("status").err
    header, *rows = rtj("status", "-A").out.splitlines()
    assert header.split()[:4] == ["NAMESPACE", "NAME", "STATE", "PODS"]
    assert [row.split()[:4] for row in rows] == [["team", f"job{n}", "Running", "3/3"] for n in range(5)]
    assert len(json.loads(rtj("status", "-A", "-o", "json").out)["items"]) == 5


@pytest.mark.parametrize("form", ["text", "json", "yaml"])
def test_escape_sequences_in_a_jobs_text_are_not_passed_on(server, rtj, sim, form):
    server.put(JOBS, job(status=sim.status))
    printed = rtj("status", "gpt", "-o", form).out
    assert "[bold]x[/bold]" in printed
    assert printed.replace("\n", "").isprintable()
    if form != "text":
        data = yaml.safe_load(printed)
        assert data["status"] == sim.status.to_json()
        assert data["explanation"]["incidents"][0]["culprit"] == "the script"


def test_colour_is_used_only_on_a_terminal_without_no_color(server, rtj, sim, monkeypatch):
    server.put(JOBS, job(status=sim.status))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "")
    assert rtj("status", "gpt").out.startswith("\x1b[1;32mgpt is running")
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in rtj("status", "gpt").out


def test_the_history_adds_incidents_if_it_is_this_jobs_and_may_be_read(server, rtj, sim):
    server.put(JOBS, job(status=sim.status))
    older = sim.status.incidents[0].model_copy(update={"time": 5.0})
    metadata = {"name": "gpt", "namespace": "default", "ownerReferences": [{"uid": "uid-gpt"}]}
    server.put("traininghistories", {"metadata": metadata, "history": History(incidents=[older]).to_json()})
    assert "2 incidents" in rtj("status", "gpt").out
    metadata["ownerReferences"] = [{"uid": "an earlier job"}]
    assert "1 incident:" in rtj("status", "gpt").out
    server.answers["/traininghistories/gpt"] = 403, {}
    server.forbid("events")
    assert "1 incident:" in rtj("status", "gpt").out


def test_a_starting_job_shows_its_pods_and_warnings(server, rtj):
    sim = Simulation()
    sim.reconcile()
    server.put(JOBS, job(status=sim.status))
    server.put("pods", pod("gpt-0-a", 0))
    server.put("pods", pod("gpt-1-a", 1, state="waiting", node=None))
    event = {"type": "Warning", "involvedObject": {"uid": "uid-gpt"}, "lastTimestamp": "2026-01-01T00:00:00Z"}
    for reason in ("ColdStart", "Crash"):
        metadata = {"name": reason, "namespace": "default"}
        server.put("events", {**event, "metadata": metadata, "reason": reason, "message": f"About {reason}."})
    printed = rtj("status", "gpt").out
    assert "1 pod is yet to be created, 1 pod is waiting for a node and 1 pod is warming up or ready." in printed
    assert "About ColdStart." in printed and "About Crash" not in printed


def test_a_watch_outlasts_a_broken_connection_and_ends_with_the_job(server, rtj):
    sim = Simulation.training(runPolicy={"backoffLimit": 0})
    server.put(JOBS, job(status=sim.status))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(rtj, "status", "gpt", "--watch")
        wait_for(lambda: watches(server) == 1)
        server.cut_streams()
        wait_for(lambda: watches(server) == 2)
        sim.crash()
        server.put(JOBS, job(status=sim.status))
    code, printed, _ = result.result()
    assert code == 1
    assert printed.startswith("gpt is running") and "\ngpt failed at" in printed


def test_a_watch_ends_when_the_job_is_deleted(server, rtj, sim):
    server.put(JOBS, job(status=sim.status))
    with ThreadPoolExecutor() as pool:
        result = pool.submit(rtj, "status", "gpt", "-w")
        wait_for(lambda: watches(server))
        with server.changed:
            server.delete(JOBS, "gpt")
            server.cut_streams()  # so the deletion falls between two watches
    assert "was deleted before it ended" in result.result().err


@pytest.mark.parametrize("command", ["status", "suspend"])
@pytest.mark.parametrize(("section", "field"), [("spec", "replicas"), ("status", "attempt")])
def test_an_unreadable_job_is_refused_with_the_fields_path(server, rtj, command, section, field):
    body = job()
    body[section] = {**body.get(section, {}), field: "many"}
    server.put("resilienttrainingjobs", body)

    result = rtj(command, "gpt")

    assert result.code == 1 and f"can't read {section}.{field} of gpt" in result.err
