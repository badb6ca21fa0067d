import asyncio
from dataclasses import replace

import pytest

from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.control import history_writer
from rtj.kube.errors import ApiError
from tests.unit.control.bodies import job

JOB = Job.from_json(job("gpt"))


class Server:
    def __init__(self, *errors):
        self.stored, self.errors, self.writes = None, list(errors), 0

    async def request(self, method, path, body=None):
        if method == "GET" and self.stored is None:
            raise ApiError(404, {})
        if method != "GET":
            self.writes += 1
            if self.errors:
                raise ApiError(self.errors.pop(0), {})
            self.stored = body
        return self.stored

    @property
    def steps(self):
        return [point["step"] for point in self.stored["history"]["points"]]


def run(server, steps, of=JOB, ends=True):
    """One operator's life, with a write of status every five seconds."""

    async def reconciles():
        writer, before = history_writer.HistoryWriter(server), JobStatus()
        for step in steps:
            phase = "Succeeded" if ends and step == steps[-1] else "Running"
            status = JobStatus(phase=phase, attempt=1, step=step, update_time=5.0 * step)
            writer.record(replace(of, status=status), before, None, 5.0 * step, status_interval=5.0)
            await asyncio.gather(*(asyncio.all_tasks() - {asyncio.current_task()}))
            before = status

    asyncio.run(reconciles())


def test_it_writes_once_a_minute_and_at_the_end_and_a_new_operator_goes_on():
    server = Server()
    run(server, range(1, 14), ends=False)
    run(server, range(14, 30))

    assert (server.steps, server.writes) == (list(range(1, 30)), 3)


def test_the_history_of_an_earlier_job_of_that_name_is_written_over():
    server = Server()
    run(server, [1, 2])
    run(server, [7], of=replace(JOB, uid="another"))

    assert server.steps == [7]
    assert [owner["uid"] for owner in server.stored["metadata"]["ownerReferences"]] == ["another"]


@pytest.mark.parametrize("code", [409, 429, 503])
def test_a_transient_failure_loses_nothing(code, monkeypatch):
    monkeypatch.setattr(history_writer, "_RETRY_SECONDS", 0)
    run(server := Server(code), [1, 2, 3])

    assert server.steps == [1, 2, 3]


def test_a_missing_crd_is_logged_once_and_not_retried_in_a_loop(caplog):
    run(server := Server(404, 404, 404), range(1, 20))

    assert server.writes == 2
    assert caplog.text.count("apply its CRDs") == 1
