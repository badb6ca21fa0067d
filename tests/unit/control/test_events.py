import asyncio

import pytest

from rtj.cluster.jobs import Job
from rtj.control.events import EventRecorder
from rtj.policy.decision import Event
from tests.unit.control.bodies import job


@pytest.mark.parametrize(
    ("pods", "messages"), [(0, []), (2, ["Created pod p0.", "Created pod p1."]), (5000, ["Created 5000 pods."])]
)
def test_the_pods_of_a_large_job_do_not_crowd_out_its_other_events(pods, messages):
    stored, large = [], Job.from_json(job("large"))

    class Server:
        async def request(self, method, path, body):
            stored.append(body["message"])
            if body["reason"] == "Crash":
                raise asyncio.CancelledError

    events = EventRecorder(Server())
    events.emit_for_pods(large, "Created", {f"uid{index}": f"p{index}" for index in range(pods)})
    events.emit(large, Event("Crash", "Rank 1 was killed."))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(asyncio.wait_for(events.send_forever(), 60))

    assert stored == [*messages, "Rank 1 was killed."]
