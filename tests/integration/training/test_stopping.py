import multiprocessing
import os
import random
import signal
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from tests.integration.training.ranks import Attempt, host_store, run, succeed
from tests.integration.training.scripts import History, checkpoints_in, save_every_step, signal_at, train
from tests.waiting import wait_for
from trainer_sidecar import Training
from trainer_sidecar.distributed import consensus
from trainer_sidecar.protocol.rank import (
    STOPPED_EXIT_CODE,
    LoopInfo,
    RankWarning,
    Resumed,
    Saved,
    SaveSettings,
    Stepped,
    Stopped,
    Stopping,
)

ENDLESS = 10**9


def train_with_jitter(path, steps=ENDLESS, synchronous=True, **options):
    jitter = random.Random()
    with Training({}, path=path, **{"interval": "1h", **options}) as training:
        for _ in training.batches(steps):
            time.sleep(jitter.random() * 0.003)
            if synchronous:
                dist.all_reduce(torch.ones(1))
            time.sleep(jitter.random() * 0.003)


def wait_for_a_step(attempt):
    wait_for(lambda: all(attempt.supervisor.of(Stepped, rank) for rank in range(attempt.size)), "a step")


def agreed_stop_step(attempt):
    """Check that every rank finished, saved and stopped at one step, and return it."""
    assert attempt.exit_codes == [STOPPED_EXIT_CODE] * attempt.size, attempt.errors
    supervisor = attempt.supervisor
    (step,) = {supervisor.of(kind, rank)[-1].step for kind in (Stepped, Saved, Stopped) for rank in range(attempt.size)}
    return step


def test_a_signal_to_one_other_rank_stops_all_at_one_step(tmp_path):
    step = 0
    for trial in range(20):
        # Some trials have saves in flight when the signal comes, and some have ranks that drift apart.
        arguments = {"path": tmp_path, "interval": "1ms" if trial % 3 == 0 else "1h", "synchronous": trial % 5 != 4}
        signalled = 1 + trial % 2
        with Attempt(train_with_jitter, arguments=arguments) as attempt:
            wait_for_a_step(attempt)
            os.kill(attempt.processes[signalled].pid, signal.SIGTERM)
            attempt.wait()
        assert [attempt.supervisor.of(Resumed, rank) for rank in range(3)] == [[Resumed(step)]] * 3
        step = agreed_stop_step(attempt)
        assert [attempt.supervisor.of(Stopping, rank) for rank in range(3)] == [
            [Stopping(rank == signalled)] for rank in range(3)
        ]


def test_all_ranks_may_get_a_signal_of_the_jobs_choice(tmp_path):
    with Attempt(train_with_jitter, arguments={"path": tmp_path, "stop_signal": "SIGUSR1"}) as attempt:
        wait_for_a_step(attempt)
        for process in attempt.processes:
            os.kill(process.pid, signal.SIGUSR1)
        attempt.wait()
    agreed_stop_step(attempt)


def signal_within(method):
    original = getattr(History, method)

    def signalling(*arguments):
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    setattr(History, method, signalling)


def test_a_notice_during_a_save_or_a_restore_stops_without_another_step(tmp_path):
    saving = run(
        train, path=tmp_path, steps=9, before=partial(signal_within, "state_dict"), during_step=save_every_step
    )
    assert agreed_stop_step(saving) == 1
    restoring = run(train, path=tmp_path, steps=9, before=partial(signal_within, "load_state_dict"))
    assert restoring.exit_codes == [STOPPED_EXIT_CODE] * 3
    assert restoring.supervisor.heard[0][-1] == Stopped(1)
    assert not restoring.supervisor.of(Stepped)


def group_made_inside(path, signalled):
    with Training({}, path=path) as training:
        if signalled and os.environ["RANK"] == "1":
            os.kill(os.getpid(), signal.SIGTERM)
        dist.init_process_group("gloo")
        for _ in training.batches(3):
            pass
        dist.destroy_process_group()
    return training.step


def test_the_process_group_may_be_made_after_entry(tmp_path):
    assert run(group_made_inside, backend=None, path=tmp_path, signalled=True).exit_codes == [STOPPED_EXIT_CODE] * 3
    assert succeed(group_made_inside, backend=None, path=tmp_path, signalled=False).results == [3] * 3
    assert checkpoints_in(tmp_path) == ["epoch-000002-step-000000003"]


def group_that_no_launcher_announced(path, steps):
    size = int(os.environ.pop("WORLD_SIZE"))  # as under torch.multiprocessing.spawn
    with Training({}, path=path) as training:
        dist.init_process_group("gloo", world_size=size)
        return list(training.batches(steps))


def test_a_group_that_appears_unannounced_resumes_together(tmp_path):
    for steps, expected in [(2, [0, 1]), (3, [2])]:
        attempt = succeed(group_that_no_launcher_announced, backend=None, path=tmp_path, steps=steps)
        assert attempt.results == [expected] * 3


def on_a_used_store(path):
    # torch's own groups don't survive an earlier run's keys, so this one gets a new prefix. Only Training sees them.
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    rank = int(os.environ["RANK"])
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(str(store.add(f"starts/{rank}", 1)), store), rank=rank, world_size=3
    )
    dist.distributed_c10d._get_default_store = lambda: store
    train(
        path, ENDLESS, during_step=lambda training: training.step % 4 == 2 and signal_at(training.step + 1, 1, training)
    )


def test_keys_that_earlier_runs_left_in_the_store_do_no_harm(tmp_path):
    store, steps = host_store(), []
    for _ in range(3):
        with Attempt(on_a_used_store, arguments={"path": tmp_path}, backend=None, store=store) as attempt:
            attempt.wait()
        steps.append(agreed_stop_step(attempt))
    assert steps == sorted(set(steps))


def test_stops_work_without_a_path():
    attempt = run(train, path=None, steps=ENDLESS, during_step=partial(signal_at, 2, 1))
    assert attempt.exit_codes == [STOPPED_EXIT_CODE] * 3
    assert len(attempt.supervisor.notes("NoCheckpointPath")) == 1


def fault_in_the_vote(path, fault):
    consensus.VOTE_TIMEOUT = timedelta(seconds=0.2)
    vote = consensus.StoreVote.vote

    def faulty_vote(self, round_, ballot):
        if dist.get_rank() == 2 and round_ == 0:
            if fault == "death":
                os.kill(os.getpid(), signal.SIGKILL)
            self._own.wait(["0/decision"])  # until the others have given up on it
        return vote(self, round_, ballot)

    consensus.StoreVote.vote = faulty_vote
    train(path, ENDLESS, during_step=partial(signal_at, 2, 1))


def test_a_death_during_the_vote_holds_nobody_for_ever(tmp_path):
    assert run(fault_in_the_vote, path=tmp_path, fault="death").exit_codes == [1, 1, -signal.SIGKILL]


def test_a_rank_that_votes_too_late_only_delays_the_stop(tmp_path):
    agreed_stop_step(run(fault_in_the_vote, path=tmp_path, fault="delay"))


def signal_children(training):
    child = multiprocessing.Process(target=threading.Event().wait)
    child.start()
    child.terminate()
    child.join()
    assert child.exitcode == -signal.SIGTERM
    if training.step == 2:  # by now the worker has delivered a batch
        for worker in multiprocessing.active_children():
            os.kill(worker.pid, signal.SIGUSR1)


@pytest.mark.parametrize("stop_signal", ["SIGTERM", "SIGUSR1"])
def test_a_signal_to_a_forked_child_is_no_stop(tmp_path, stop_signal):
    workers = int(stop_signal == "SIGUSR1")
    attempt = succeed(
        train, 2, path=tmp_path, steps=5, workers=workers, during_step=signal_children, stop_signal=stop_signal
    )
    assert not attempt.supervisor.of(Stopping)


def train_in_a_job_that_sends_sigterm(**options):
    os.environ["RTJ_STOP_SIGNAL"] = "SIGTERM"
    train(**options)


def test_a_script_with_a_stop_signal_of_its_own_saves_on_the_jobs_too(tmp_path):
    options = {"path": tmp_path, "steps": 9, "stop_signal": "SIGUSR1", "during_step": partial(signal_at, 2, 0)}
    attempt = run(train_in_a_job_that_sends_sigterm, 1, **options)
    assert (attempt.exit_codes, checkpoints_in(tmp_path)) == ([75], ["epoch-000001-step-000000002"])
    assert {info.saves_on_stop for info in attempt.supervisor.of(LoopInfo)} == {True}
    assert not attempt.supervisor.of(RankWarning)


def test_a_request_saves_once_however_late_a_pod_hears_of_it(tmp_path):
    with Attempt(train_with_jitter, arguments={"path": tmp_path, "interval": None}) as attempt:
        supervisor = attempt.supervisor
        wait_for_a_step(attempt)
        for requests in (1, 2):
            supervisor.tell(0, SaveSettings(3600, keep=1, requests=requests - 1))
            supervisor.tell(2, SaveSettings(3600, keep=1, requests=requests))
            wait_for(lambda: len(supervisor.of(Saved)) >= requests, "the save")  # noqa: B023
            for rank in (0, 1):
                supervisor.tell(rank, SaveSettings(3600, keep=1, requests=requests))
        wait_for(lambda: supervisor.of(Stepped)[-1].step > supervisor.of(Saved)[-1].step + 10, "more steps")
        assert len(supervisor.of(Saved)) == 2
        assert len(checkpoints_in(tmp_path)) == 1
        supervisor.tell(0, SaveSettings(0.001, keep=1, requests=2))
        wait_for(lambda: len(supervisor.of(Saved)) > 5, "the new interval to apply")


def test_a_script_that_asks_on_every_rank_gets_that_very_step(tmp_path):
    attempt = succeed(train, path=tmp_path, steps=8, keep=2, during_step=save_every_step)
    assert [saved.step for saved in attempt.supervisor.of(Saved, 1)] == list(range(1, 9))
    assert checkpoints_in(tmp_path) == ["epoch-000001-step-000000007", "epoch-000001-step-000000008"]


def save_on_rank_0_and_break(path):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with Training({"optimizer": optimizer}, path=path) as training:
        for step in training.batches(100):
            dist.barrier()
            optimizer.step()
            if step == 4:
                if dist.get_rank() == 0:
                    training.save()
                break


def test_a_save_that_one_rank_asked_for_survives_a_break(tmp_path):
    succeed(save_on_rank_0_and_break, path=tmp_path)
    assert checkpoints_in(tmp_path) == ["epoch-000001-step-000000005"]


def test_voting_leaves_no_pile_of_keys_in_the_store(tmp_path):
    attempt = succeed(train, path=tmp_path, steps=15, during_step=save_every_step)
    assert len([key for key in attempt.store.list_keys() if key.endswith(("votes", "voters", "decision"))]) <= 6
