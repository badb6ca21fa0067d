"""A rank's steps wake no supervisor, and still none is lost or dated late."""

import asyncio
import time

import pytest

from trainer_sidecar.protocol import rank
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState
from trainer_sidecar.supervisor import worker_group as runs
from trainer_sidecar.supervisor.channel import Channel, listen
from trainer_sidecar.training.supervisor_client import SupervisorConnection


class Pod:
    def __init__(self, folder):
        self.run = runs.WorkerGroup(
            DesiredPodState("gpt", 0, 1, DesiredAttempt(1, "localhost", 1)), None, folder, lambda: None
        )
        self.heard = []
        listen(folder / "socket", self._on_connection)
        self.link = SupervisorConnection(str(folder / "socket"), rank.Hello(1, 0, 1), lambda settings: None)

    def _on_connection(self, connection):
        self.run.catch_up()
        Channel(connection, rank.FROM_RANK, self._on_message, lambda channel: None).drain()

    def _on_message(self, channel, message):
        self.heard.append(message)
        (self.run.greet if isinstance(message, rank.Hello) else self.run.hear)(channel, message)

    async def say(self, *messages):
        for message in messages:
            self.link.send(message)
        async with asyncio.timeout(20):
            while messages[-1] not in self.heard:
                await asyncio.sleep(0.001)


@pytest.fixture
def play(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(runs, "_REST_SECONDS", 600)

    def play(scenario, step_seconds=100.0):
        async def main():
            pod = Pod(tmp_path_factory.mktemp("pod"))
            await pod.say(rank.Resumed(0), rank.Stepped(1, step_seconds))
            await scenario(pod)
            pod.link.close()

        asyncio.run(main())

    return play


def test_a_report_has_the_unread_steps_with_the_time_at_which_they_ended(play):
    async def scenario(pod):
        pod.link.send(rank.Stepped(2, 100.0))
        sent = time.time()
        for _ in range(10):
            await asyncio.sleep(0.001)
        assert pod.heard[-1].step == 1

        latest = pod.run.report().progress.latest

        assert latest.step == 2
        assert latest.time < sent + 1e-5

    play(scenario)


def test_a_stop_is_heard_at_once(play):
    async def scenario(pod):
        await pod.say(rank.Stopping(signalled=True))
        assert pod.run.is_stopping

    play(scenario)


def test_short_steps_are_read_before_they_fill_the_socket(play):
    async def scenario(pod):
        await pod.say(rank.Stepped(2, 0.001))
        assert pod.heard[-1].step == 2

    play(scenario, step_seconds=0.001)
