"""The worker group is not tied to an attempt."""

import asyncio
import os
import signal
import socket
import subprocess

from trainer_sidecar.protocol import rank
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState
from trainer_sidecar.supervisor import messages
from trainer_sidecar.supervisor.attempt import Attempt
from trainer_sidecar.supervisor.channel import Channel
from trainer_sidecar.supervisor.worker_group import WorkerGroup


def start_attempt(number, workers, folder):
    desired = DesiredPodState("job", 0, 1, DesiredAttempt(number, "127.0.0.1", number))
    attempt = Attempt(desired, workers, None, folder, lambda: None)
    attempt.start()
    return attempt


def add_worker(attempt, rank_number):
    worker = attempt.add_worker(rank_number, stderr=2)
    worker.stderr.close_inlet()
    return worker


def test_a_worker_and_its_session_can_outlive_an_attempt_and_count_for_the_next(tmp_path):
    async def run():
        workers = WorkerGroup(tmp_path)
        first = start_attempt(1, workers, tmp_path)
        lost, survivor = add_worker(first, 0), add_worker(first, 1)
        ours, theirs = socket.socketpair()
        workers.add_session(Channel(ours, rank.FROM_RANK, workers.on_message, lambda _: None), rank.Hello(1, 1, 7))
        workers.on_exit(lost, 3)
        first.end()

        second = start_attempt(2, workers, tmp_path)
        assert (second.alive, second.env["RTJ_ATTEMPT"], second.report().failures) == (1, "2", ())
        with theirs:
            messages.send(theirs, rank.Fatal("Reason", "why"))
            workers.on_exit(survivor, 4)
        return first.report(), second.report()

    first, second = asyncio.run(run())

    assert ([(each.rank, each.exit_code) for each in first.failures], first.fatal) == ([(0, 3)], None)
    assert ([(each.rank, each.exit_code) for each in second.failures], second.fatal.reason) == ([(1, 4)], "Reason")


def test_a_signal_that_came_before_an_exit_is_seen_first(tmp_path):
    async def run():
        attempt = start_attempt(1, WorkerGroup(tmp_path), tmp_path)
        worker = add_worker(attempt, 5)
        pipe = os.open(worker.signals.path, os.O_WRONLY)
        os.write(pipe, bytes([signal.SIGTERM]))
        os.close(pipe)
        attempt.workers.on_exit(worker, 0)
        return attempt.report()

    report = asyncio.run(run())

    assert (report.stopping, report.signalled_rank, report.alive, report.failures) == (True, 5, 0, ())


def test_a_rank_is_not_signalled_if_its_unread_message_says_that_it_is_stopping(tmp_path):
    async def run():
        workers = WorkerGroup(tmp_path)
        attempt = start_attempt(1, workers, tmp_path)
        ours, theirs = socket.socketpair()
        with theirs, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
            add_worker(attempt, 0).pid = process.pid
            channel = Channel(ours, rank.FROM_RANK, workers.on_message, lambda _: None)
            workers.add_session(channel, rank.Hello(attempt=1, rank=0, pid=process.pid))
            messages.send(theirs, rank.Stopping(signalled=True))
            return attempt.request_stop(), attempt.report().signalled_rank

    assert asyncio.run(run()) == ([], 0)
