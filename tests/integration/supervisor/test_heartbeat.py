"""What a real supervisor sees of real ranks that step, work, wait and hang."""

import os
import shutil
import signal
import socket
import tempfile
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import Pod, read_pid
from tests.waiting import wait_for
from trainer_sidecar.protocol import constants
from trainer_sidecar.protocol.heartbeat import Activity, Blocker

PRELUDE = """
import ctypes, os, pathlib, queue, signal, socket, subprocess, sys, threading, time
import torch, torch.distributed as dist

rank = int(os.environ["RANK"])

def hold_until(name):
    while not os.path.exists(name):
        time.sleep(0.5)

a, b = threading.Lock(), threading.Lock()

def start(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()

def tick():
    while True:
        time.sleep(1)

def hold(lock, then):
    with lock:
        then()

class Subclassed(torch.optim.SGD):
    def step(self):
        super().step()

model = torch.nn.Linear(2, 2)
optimizers = [torch.optim.SGD([model.weight], lr=0.1), Subclassed([model.bias], lr=0.1)]

def step():
    model(torch.ones(2)).sum().backward()
    for optimizer in optimizers:
        optimizer.step()
"""

WAITS = {
    "backward": "step()",
    "barrier": "dist.barrier(groups[0])",
    "broadcast": "dist.broadcast(torch.ones(1), last, groups[1])",
    "recv": "dist.recv(torch.ones(1), last)",
    "irecv": "dist.irecv(torch.ones(1), last).wait()",
}
WORKS = {
    "a tenth of a core": "while True:\n  end = time.thread_time() + 0.05\n  while time.thread_time() < end: pass\n"
    "  time.sleep(0.45)",
    "writes": "while True: pathlib.Path('out').write_bytes(bytes(20_000)); time.sleep(0.5)",
    "downloads": "peer = socket.socket(socket.AF_UNIX); peer.connect('feed')\n"
    "threading.Thread(target=lambda: [0 for _ in iter(lambda: peer.recv(9999), b'')]).start()\ntime.sleep(1e9)",
    "has a busy child": "subprocess.run(['nice', 'sh', '-c', 'while :; do sleep 0.05; done'])",
    "evaluates": "def evaluate():\n  while True: time.sleep(0.05); model.module(torch.ones(2))\nevaluate()",
}
LOAD = "next(iter(torch.utils.data.DataLoader([0, 1], num_workers=1, multiprocessing_context='fork', collate_fn={})))"
IDLES = {
    "ticks": "while True: time.sleep(1)",
    "sleeps": "time.sleep(1e9)",
    "loads": LOAD.format("lambda _: time.sleep(1e9)"),
    "waits for a holder that sleeps": "start(hold, a, lambda: time.sleep(1e9)); time.sleep(0.5)\nwith a:\n  pass",
    "waits for a thread that reads": "pair = socket.socketpair(); q = queue.Queue()\n"
    "start(lambda: q.put(pair[0].recv(1)))\nq.get()",
    "waits for a timer": "event = threading.Event(); threading.Timer(9999, event.set).start(); event.wait()",
    "waits for another process": "torch.multiprocessing.get_context('fork').Semaphore(0).acquire()",
    "waits for a signal": "event = threading.Event(); signal.signal(signal.SIGUSR2, lambda *_: event.set())\n"
    "event.wait()",
    "waits for an alarm": "signal.signal(signal.SIGALRM, print); threading.Event().wait()",
}
DEADLOCKS = {
    "takes a lock twice": "start(tick)\na.acquire(); a.acquire()",
    "takes locks in two orders": "start(tick); start(hold, a, lambda: time.sleep(0.5) or hold(b, print))\n"
    "hold(b, lambda: time.sleep(0.5) or hold(a, print))",
    "outlives its producer": "q = queue.Queue(); start(lambda: None); q.get()",
    "deadlocks with the GIL": "start(tick); mutex = ctypes.create_string_buffer(64)\n"
    "for _ in range(2): ctypes.PyDLL(None).pthread_mutex_lock(mutex)",
    "forks with a lock held": f"a.acquire(); {LOAD.format('lambda _: a.acquire()')}",
    "has a stopped worker": LOAD.format("lambda _: os.kill(os.getpid(), signal.SIGSTOP)"),
}
OTHERS = {
    "sleeps with a collective open": "work = dist.barrier(groups[2], async_op=True); time.sleep(1e9)",
    "uploads": "peer = socket.create_connection(('127.0.0.1', PORT)); peer.sendall(bytes(10**8))",
    "raises": "threading.Thread(target=tick).start(); raise KeyError('out of luck')",
}
CASES = {**WAITS, **WORKS, **OTHERS, **DEADLOCKS, **IDLES}
RANK_OF = {name: rank for rank, name in enumerate(CASES)}


class Job:
    """A pod behind torchrun, whose script and size change from attempt to attempt."""

    def __init__(self, folder):
        self.folder = folder
        self._attempts = 0
        (folder / "train.py").touch()
        self.pod = Pod(folder, "pod", ["torchrun", f"--nproc-per-node={len(CASES)}", "train.py"], {})
        self.pod.send_desired()
        self.pod.wait_until_ready()

    def run(self, script, ranks):
        spare = f"import os, time\nif int(os.environ['RANK']) >= {ranks}: time.sleep(1e9)\n"
        (self.folder / "train.py").write_text(f"{spare}os.environ['WORLD_SIZE'] = '{ranks}'{PRELUDE}{script}")
        self._attempts += 1
        self.pod.begin(self._attempts)


@pytest.fixture(scope="module")
def job():
    folder = Path(tempfile.mkdtemp(prefix="rtj-"))
    job = Job(folder)
    yield job
    job.pod.close()
    print(job.pod.log)
    shutil.rmtree(folder)


def heartbeat_when(pod, condition, what):
    def find():
        run = pod.report.run
        assert not run.failures, run.failures
        return run.heartbeat if run.heartbeat and condition(run.heartbeat) else None

    return wait_for(find, what)


def by_rank(heartbeat):
    return {state.rank: state for state in heartbeat.ranks}


def feed(listener, done):
    with listener, listener.accept()[0] as connection:
        while not done.wait(0.05):
            connection.send(bytes(1000))


def drain(listener, done):
    with listener, listener.accept()[0] as connection:
        while not done.wait(0.1):
            connection.recv(100_000)


def test_ranks_that_wait_work_and_idle_are_told_apart(job):
    listener, done = socket.socket(socket.AF_UNIX), threading.Event()
    listener.bind(str(job.folder / "feed"))
    listener.listen()
    threading.Thread(target=feed, args=(listener, done), daemon=True).start()
    sink = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=drain, args=(sink, done), daemon=True).start()
    script = f"""
import datetime
PORT = {sink.getsockname()[1]}
dist.init_process_group("gloo")
last = dist.get_world_size() - 1
groups = [dist.new_group([1, last]), dist.new_group([2, last])]
groups.append(dist.new_group([{RANK_OF["sleeps with a collective open"]}, last], datetime.timedelta(minutes=25)))
model = torch.nn.parallel.DistributedDataParallel(model)
def fit_and_validate():
    for _ in range(5):
        step()
"""
    for rank, code in enumerate(CASES.values()):
        script += f"    if rank == {rank}:\n" + "".join(f"        {line}\n" for line in code.splitlines())
    job.run(script + "fit_and_validate()", ranks=len(CASES))

    def is_conclusive(heartbeat):
        ranks = by_rank(heartbeat)
        are_blocked = heartbeat.steps and ranks and all(ranks[RANK_OF[name]].blocked_seconds >= 2 for name in DEADLOCKS)
        return are_blocked and all(ranks[RANK_OF[name]].idle_seconds >= 3 for name in IDLES)

    heartbeat = heartbeat_when(job.pod, is_conclusive, "the idle ranks")
    done.set()

    ranks = {name: by_rank(heartbeat)[rank] for name, rank in RANK_OF.items()}
    assert (heartbeat.activity, heartbeat.steps, len(heartbeat.ranks)) == (Activity.STEPPING, 5, len(CASES))
    waiting = {name for name, state in ranks.items() if state.waiting}
    assert waiting == {*WAITS, "sleeps with a collective open"}
    assert [name for name, state in ranks.items() if state.may_go_on] == ["sleeps with a collective open"]
    assert all(heartbeat.quiet_seconds - ranks[name].waiting_from >= 2 for name in WAITS)
    assert [name for name in (*WORKS, "uploads") if ranks[name].idle_seconds >= 3] == []
    blockers = {name: state.blocker for name, state in ranks.items() if state.blocked_seconds}
    assert blockers == dict.fromkeys(DEADLOCKS, Blocker.LOCK) | {
        "forks with a lock held": Blocker.DEADLOCKED_WORKER,
        "has a stopped worker": Blocker.STOPPED_WORKER,
    }
    assert {name: state.exit_code for name, state in ranks.items() if state.failed_seconds} == {"raises": 1}
    assert ranks["raises"].traceback.endswith("KeyError: 'out of luck'\n")
    assert heartbeat.collective_timeout_seconds == 1500, "the script's own, and not gloo's default of half an hour"
    assert len([name for name, state in ranks.items() if state.stack]) == 2
    culprit = {sequence.group: sequence for sequence in ranks[list(CASES)[-1]].sequences}
    assert len(culprit) == 4
    for name in ("backward", "barrier", "broadcast"):
        ahead = ranks[name].sequences[0]
        assert ahead.queued > ahead.finished == culprit[ahead.group].queued == culprit[ahead.group].finished


def test_a_rank_that_holds_the_gil_has_a_stack_and_one_that_is_stopped_is_seen(job):
    job.run(
        """
def stuck_in_c():
    ctypes.PyDLL(None).sleep(1000)
    os._exit(9)
step()
if rank == 0:
    threading.Thread(target=lambda: [time.sleep(0.3) for _ in range(9999)]).start()
    stuck_in_c()
os.kill(os.getpid(), signal.SIGSTOP)
""",
        ranks=2,
    )

    def is_conclusive(heartbeat):
        ranks = by_rank(heartbeat)
        return ranks and ranks[0].stack and ranks[0].idle_seconds >= 2 and ranks[1].stopped_seconds >= 2

    holder = by_rank(heartbeat_when(job.pod, is_conclusive, "both ranks"))[0]

    assert [line.rpartition(" in ")[2] for line in holder.stack.splitlines()] == ["<module>", "stuck_in_c"]
    assert (holder.waiting, holder.stopped_seconds) == (False, 0)


def test_training_reports_its_steps_saves_and_end(job):
    job.run(
        """
from trainer_sidecar import Training

class SlowToSave:
    def state_dict(self):
        if os.path.exists("stepping"):
            hold_until("saved")
        return {}
    def load_state_dict(self, state): ...

step()
state = {"model": model, "first": optimizers[0], "second": optimizers[1], "slow": SlowToSave()}
with Training(state, path="checkpoints", interval="1h") as training:
    for number in training.batches(steps=3):
        step(), step()
        if number == 2:
            hold_until("stepping")
    time.sleep(1e9)
""",
        ranks=1,
    )

    assert (
        heartbeat_when(
            job.pod, lambda heartbeat: heartbeat.activity == Activity.STEPPING and heartbeat.steps > 1, "steps"
        ).steps
        == 2
    )
    (job.folder / "stepping").touch()
    heartbeat_when(job.pod, lambda heartbeat: heartbeat.activity == Activity.SAVING, "the save")
    (job.folder / "saved").touch()
    assert heartbeat_when(job.pod, lambda heartbeat: heartbeat.activity == Activity.ENDING, "the end").steps == 3


def test_the_report_of_a_kill_has_the_exact_step_of_the_rank_that_died(job):
    job.run(
        """
for _ in range(37 + rank):
    step()
if rank == 0:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(1e9)
""",
        ranks=2,
    )

    run = wait_for(lambda: (run := job.pod.report.run).failures and run, "the failure")

    assert (run.heartbeat.steps, run.heartbeat.activity) == (37, Activity.ENDING)
    assert (run.failures[0].exit_code, run.failures[0].out_of_memory) == (137, False)
    assert run.started_at < run.heartbeat.first_step_at < run.heartbeat.last_step_at <= run.failures[0].time
    assert (run.heartbeat.world_size, run.heartbeat.spans_pods) == (0, False)


def test_the_report_of_a_kill_has_the_exact_step_of_a_session_too(job):
    job.run(
        """
from trainer_sidecar import Training

with Training({"model": model}) as training:
    for number in training.batches(steps=1000):
        if number == 777:
            os.kill(os.getpid(), signal.SIGKILL)
""",
        ranks=1,
    )

    run = wait_for(lambda: (run := job.pod.report.run).failures and run, "the failure")

    assert (run.progress.first.step, run.progress.latest.step, run.heartbeat.steps) == (1, 777, 777)
    assert run.progress.first.time < run.progress.latest.time <= run.failures[0].time


def test_a_patch_that_is_missing_on_every_rank_is_one_warning_and_makes_the_timings_unreliable(job):
    job.pod.send_desired(report_seconds=0.5)
    job.run("del dist.Work.wait\nwhile True: step(); time.sleep(0.05)", ranks=2)

    report = job.pod.wait(lambda report: report.run.timings, "timings")

    missing = f"rtj could not patch torch.distributed.Work.wait under torch {version('torch')}"
    [warning] = [each for each in report.warnings if each.reason == "TorchPatchMissing"]
    assert warning.message.startswith(missing)
    assert report.run.timings.unreliable_reason.startswith(missing)


def test_ranks_started_below_a_shell_are_found_and_step_without_an_optimizer(start_pod, folder):
    (folder / "train.py").write_text("""
import importlib.util, os, time
importlib.util.find_spec("torch")
import torch, torch.distributed as dist

def work(index):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=index, world_size=2)
    from trainer_sidecar.telemetry.rank import telemetry
    telemetry.record.advances += 118  # instead of a minute's wait
    stop = torch.zeros(1)
    while not stop:
        time.sleep(0.05)
        dist.all_reduce(stop.fill_(os.path.exists("hang")))
    if index == 1:
        while not os.path.exists("end"):
            time.sleep(1)
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
""")
    pod = start_pod("sh", "-c", "python train.py; exit $?")
    pod.send_desired(node_rank=5, nodes=6)
    pod.begin(1)

    assert heartbeat_when(pod, lambda heartbeat: heartbeat.activity == Activity.STEPPING, "the loop").ranks == ()
    (folder / "hang").touch()
    heartbeat = heartbeat_when(
        pod, lambda heartbeat: heartbeat.ranks and all(state.stack for state in heartbeat.ranks), "the hang"
    )

    assert [(state.rank, state.waiting) for state in heartbeat.ranks] == [(0, True), (1, False)]
    assert heartbeat.ranks[1].stack.endswith("in work\n    time.sleep(1)\n")
    (folder / "end").touch()
    run = pod.wait_until_ranks_end()
    assert (run.failures, run.heartbeat.world_size, run.heartbeat.spans_pods) == ((), 2, False)


def test_a_script_without_torch_has_a_heartbeat_only_while_it_is_stopped(start_pod, folder):
    (folder / "train.py").write_text("""
import os, pathlib, sys, time
assert "torch" not in sys.modules and "trainer_sidecar.telemetry.rank" not in sys.modules
pathlib.Path("pid").write_text(str(os.getpid()))
time.sleep(1e9)
""")
    pod = start_pod("sh", "-c", "python train.py; true")
    pod.send_desired()
    pod.begin(1)
    pid = read_pid(folder / "pid")

    os.kill(pid, signal.SIGSTOP)
    [state] = heartbeat_when(pod, lambda heartbeat: heartbeat.ranks, "the stop").ranks
    os.kill(pid, signal.SIGCONT)

    assert state.stopped_seconds > 0
    pod.wait(lambda report: report.run.heartbeat is None, "the rank to go on")


COUNTS_TO_30 = """
from trainer_sidecar import Training
with Training({"model": model}) as training:
    for number in training.batches(100):
        if number == 30:
            os.kill(os.getpid(), signal.SIGKILL)
        step()
"""
# The user may read every file, since Python may be installed in root's home, but may write only as any other user.
AS_NOBODY = (
    "setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps +dac_read_search --ambient-caps +dac_read_search"
)


@pytest.mark.skipif(os.system(f"{AS_NOBODY} true 2>/dev/null") != 0, reason="needs root, and setpriv")
def test_the_ranks_of_a_command_that_switches_user_are_watched(start_pod, folder):
    (folder / "train.py").write_text(PRELUDE + COUNTS_TO_30)
    pod = start_pod(*AS_NOBODY.split(), "python", "train.py", RTJ_NPROC_PER_NODE="1", USER="nobody", HOME="/tmp")
    pod.send_desired()
    pod.wait_until_ready()
    run = pod.train()
    assert (run.heartbeat.steps, run.progress.latest.step) == (30, 30)


def test_the_last_step_is_known_even_if_a_rank_has_no_telemetry_file(start_pod, folder):
    (folder / "train.py").write_text(PRELUDE + COUNTS_TO_30)
    command = f"{constants.TELEMETRY_FILE_ENV}=/no/such/folder exec python train.py"
    pod = start_pod("sh", "-c", command, RTJ_NPROC_PER_NODE="1")
    pod.send_desired()
    pod.wait_until_ready()
    assert pod.train().progress.latest.step == 30
