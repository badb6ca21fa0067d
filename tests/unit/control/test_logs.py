import asyncio
import json
import logging
import subprocess
import sys
from dataclasses import replace

import pytest

from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job, Owner
from rtj.control import events, logs
from rtj.control.events import EventRecorder
from rtj.control.work_queue import WorkQueue
from rtj.policy.decision import Event
from tests.unit.control.bodies import job

UNCAUGHT_ERRORS = """
import logging, threading, warnings
from rtj.control import logs
logs.configure()
warnings.warn("old")
logging.getLogger("kopf.objects").warning("odd", extra={"k8s_ref": {"kind": "ResilientTrainingJob", "name": "gpt"}})
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
type("Doomed", (), {"__del__": lambda self: [][0]})()
raise KeyError("end")
"""


def in_attempt(name, attempt):
    return replace(Job.from_json(job(name)), status=JobStatus(attempt=attempt))


@pytest.fixture
def lines(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "rtj")
    monkeypatch.setattr(caplog.handler, "formatter", logs.JsonFormatter())
    return lambda: [json.loads(line) for line in caplog.text.splitlines()]


def test_a_librarys_line_and_a_traceback_name_the_job_of_their_own_reconcile(lines):
    async def scenario():
        queue, both, failed = WorkQueue(), asyncio.Barrier(2), asyncio.Event()

        async def reconcile(key):
            logs.set_job(in_attempt(key, len(key)))
            await both.wait()
            logging.getLogger("aiohttp").warning("from %s", key)
            if key == "bert":
                failed.set()
                raise RuntimeError("the API server is away")

        queue.start(reconcile)
        queue.add("gpt")
        queue.add("bert")
        await failed.wait()
        await asyncio.sleep(0)
        logging.getLogger("aiohttp").warning("from nobody")

    asyncio.run(scenario())

    subjects = {line["message"]: [line.get(key) for key in ("namespace", "job", "attempt")] for line in lines()}
    assert (subjects["from gpt"], subjects["from bert"]) == (["a", "gpt", 3], ["a", "bert", 4])
    assert subjects["from nobody"] == [None] * 3
    [error] = [line for line in lines() if line["level"] == "error"]
    assert (error["job"], error["traceback"].splitlines()[-1]) == ("bert", "RuntimeError: the API server is away")


def test_events_are_logged_once_and_an_incident_under_the_attempt_that_it_ended(lines):
    text = "Rank 1 failed:\n\x1b[31m\u202e100%s"

    async def reconcile():
        logs.set_job(in_attempt("gpt", 1))
        sender = EventRecorder(api=None)
        for event in (Event("Crash", text, warning=True), *[Event("AttemptStarted", "Attempt 2 starts.")] * 2):
            sender.emit(in_attempt("gpt", 2), event)

    asyncio.run(reconcile())

    assert [(line["level"], line["event"], line["attempt"], line["message"]) for line in lines()] == [
        ("warning", "Crash", 1, text),
        ("info", "AttemptStarted", 2, "Attempt 2 starts."),
    ]


def test_an_event_that_finds_the_backlog_full_is_still_logged_and_injected_pods_have_no_attempt(lines, monkeypatch):
    monkeypatch.setattr(events, "_BACKLOG", 1)
    sender, injected_pods = (
        EventRecorder(api=None),
        replace(in_attempt("x", 7), injected_owner=Owner("batch/v1", "Job", "theirs", "u")),
    )

    for reason in ("Hang", "HangEnded", "HangEnded"):
        sender.emit(injected_pods, Event(reason, ""))

    assert [(line["event"], line["job"], line["owner_kind"], "attempt" in line) for line in lines()] == [
        ("Hang", "theirs", "Job", False),
        ("HangEnded", "theirs", "Job", False),
    ]


def test_what_python_itself_would_print_is_json_too():
    result = subprocess.run([sys.executable, "-c", UNCAUGHT_ERRORS], capture_output=True, text=True)

    warning, kopfs, *errors = map(json.loads, result.stderr.splitlines())
    assert ("UserWarning: old" in warning["message"], kopfs["job"], result.returncode) == (True, "gpt", 1)
    names = [each["traceback"].splitlines()[-1].partition(":")[0] for each in errors]
    assert names == ["ZeroDivisionError", "IndexError", "KeyError"]
