"""Real ranks under a real supervisor, with torch's real profiler. One pod serves all, to import torch once."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import Pod
from tests.waiting import wait_for
from trainer_sidecar.protocol.heartbeat import Activity
from trainer_sidecar.protocol.profiling import ProfileRequest, TraceState
from trainer_sidecar.protocol.rank import STOPPED_EXIT_CODE

# Each step leaves marks with its number, so that a trace shows what it holds without rtj's word for it.
PRELUDE = """
import os, sys, time, torch
from torch.profiler import record_function
from trainer_sidecar import Training
from trainer_sidecar.telemetry import profiler

profiler._POLL_SECONDS = 0
rank = int(os.environ["RANK"])
model = torch.nn.Linear(2, 2)
optimizers = [torch.optim.SGD([each], lr=0.1) for each in model.parameters()]

def step(number, optimizers=optimizers):
    loss = model(torch.ones(2)).sum()
    with record_function(f"mark {number}"):
        loss.backward()
    for optimizer in optimizers:
        optimizer.step()

def hold(name):
    open(f"{name}.{rank}", "w").close()
    while not os.path.exists(name):
        time.sleep(0.02)
"""
TRAINS = """
with Training({{"model": model, "a": optimizers[0], "b": optimizers[1]}}, path=f"checkpoints-{{rank}}") as training:
    for done in training.batches({}):
        step(done + 1)
        {}
"""

# Runs what follows its flags as a child, as nsys does.
NSYS = """#!/bin/sh
echo "$@" >nsys-call
shift
while [ "${1#--}" != "$1" ]; do
  case $1 in --bogus*) echo "unrecognised option '$1'" >&2; exit 1;; esac
  shift
done
"$@"
"""


class Job:
    def __init__(self, folder):
        self.folder, self._attempts = folder, 0
        (folder / "train.py").touch()
        (folder / "bin").mkdir()
        path = f"{folder / 'bin'}:{Path(shutil.which('sh')).parent}"
        self.pod = Pod(folder, "pod", [sys.executable, "train.py"], {"RTJ_NPROC_PER_NODE": "2", "PATH": path})
        self.pod.send_desired()
        self.pod.wait_until_ready()

    def ask(self, start, stop, workers=("rank-1",), **fields):
        self.pod.send_desired(
            profiling=ProfileRequest(workers, start, stop, **{"path": str(self.folder / "traces"), **fields})
        )

    def begin(self, script, prelude=PRELUDE):
        (self.folder / "train.py").write_text(f"import os\nos.environ['WORLD_SIZE'] = '1'\n{prelude}{script}")
        self._attempts += 1
        self.pod.begin(self._attempts)

    def run(self, script):
        self.begin(script)
        return self.finish()

    def finish(self):
        run = self.pod.wait_until_ranks_end()
        assert not run.failures
        return run.traces

    def wait_for_hold(self, name):
        wait_for(lambda: len(list(self.folder.glob(f"{name}.*"))) == 2, name)

    def release(self, name):
        (self.folder / name).touch()

    def wait_for_request(self, condition):
        path = self.folder / f"pod/run/profiles/{self._attempts}/request"
        wait_for(lambda: condition(json.loads(path.read_text()) if path.exists() else {}), "the request")

    def install_nsys(self):
        (self.folder / "bin/nsys").write_text(NSYS)
        (self.folder / "bin/nsys").chmod(0o755)

    def clear(self):
        self.pod.send_desired(attempt=None, profiling=None)
        self.pod.wait(lambda report: not (report.run and report.run.alive), "the ranks to be gone")
        for path in [*self.folder.glob("checkpoints-*"), self.folder / "traces"]:
            shutil.rmtree(path, ignore_errors=True)
        (self.folder / "bin/nsys").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def shared_job():
    folder = Path(tempfile.mkdtemp(prefix="rtj-"))
    job = Job(folder)
    yield job
    job.pod.close()
    print(job.pod.log)
    shutil.rmtree(folder)


@pytest.fixture
def job(shared_job):
    yield shared_job
    shared_job.clear()


def names_in(trace):
    return [event.get("name", "") for event in json.loads(Path(trace.path).read_text())["traceEvents"]]


def steps_in(trace):
    marked = sorted(int(name.split()[1]) for name in names_in(trace) if name.startswith("mark "))
    assert (trace.state, trace.first_step, trace.last_step) == (TraceState.WRITTEN, marked[0], marked[-1])
    return marked


def test_an_unmodified_script_has_exactly_its_steps_captured_with_every_optimizer(job):
    job.ask(3, 6, workers=("rank-7", "rank-1*"))
    [trace] = job.run("for number in range(1, 9): step(number)")

    assert (trace.rank, steps_in(trace), trace.is_cut_short, trace.note) == (1, [3, 4, 5], False, "")
    names = names_in(trace)
    assert (names.count("aten::linear"), names.count("Optimizer.step#SGD.step")) == (3, 6)
    assert [name for name in names if name.startswith("ProfilerStep")] == [f"ProfilerStep#{n}" for n in (3, 4, 5)]
    assert [path.name for path in (job.folder / "traces").iterdir()] == [Path(trace.path).name]
    assert Path(trace.path).match("rank-1_3-6_[0-9]*.pt.trace.json")


def test_it_is_captured_from_the_first_step_and_up_to_an_early_end(job):
    job.ask(1, 9, workers=("*",))
    traces = job.run("for number in range(1, 3 + rank): step(number, optimizers[:1])")

    assert [(steps_in(each), names_in(each).count("aten::linear"), each.is_cut_short) for each in traces] == [
        ([1, 2], 2, True),
        ([1, 2, 3], 3, True),
    ]


def test_a_stop_writes_what_there_is_and_the_resumed_run_goes_on_in_its_own_numbers(job):
    job.ask(1, 6)
    job.begin(TRAINS.format(9, "if done == 2: os.kill(os.getpid(), 15)"))
    [before] = job.finish()
    job.ask(1, 6, is_retry=True)
    [after] = job.run(TRAINS.format(9, ""))

    assert [(steps_in(each), each.is_cut_short) for each in (before, after)] == [([1, 2, 3], True), ([4, 5], False)]
    assert names_in(before).count("aten::linear") == 3


def test_a_frameworks_steps_are_its_own_count(job):
    job.ask(42, 44)
    [trace] = job.run("""
from types import SimpleNamespace
from trainer_sidecar.training import settings
from trainer_sidecar.integrations.framework import FrameworkAdapter
class FakeAdapter(FrameworkAdapter):
    name, model = "fake", lambda self: self.trainer.model
    wrapped_model = optimizer = trainer_state = loop_position = write_checkpoint = log_metrics = None
adapter = FakeAdapter(SimpleNamespace(model=model), settings.resolve(os.environ))
adapter.open(1)
adapter.session.resume(adapter)
adapter.begin(40)
for number in range(41, 46):
    for is_last in (False, True):  # gradients are accumulated
        adapter.before_batch()
        step(number, optimizers * is_last)
        adapter.after_batch(number - 1 + is_last)
adapter.close(None)
""")
    assert steps_in(trace) == [42, 42, 43, 43]


def test_a_running_job_is_told_what_is_past_and_is_profiled_again_and_again(job):
    job.begin(TRAINS.format(12, "if done in (2, 3, 6): hold(f'live-{done}')"))
    seen = []
    for held, (start, stop) in {2: (1, 3), 3: (6, 8), 6: (9, 11)}.items():
        job.wait_for_hold(f"live-{held}")
        if held == 3:
            seen += job.pod.wait(lambda report: report.run.traces, "the refusal").run.traces
        job.ask(start, stop)
        job.wait_for_request(lambda request, start=start: request.get("start") == start)
        job.release(f"live-{held}")
    [past], [last] = seen, job.finish()

    assert (past.state, past.note) == (
        TraceState.FAILED,
        "these steps were already past, at step 4; ask for later ones",
    )
    assert steps_in(last) == [9, 10]
    assert len(list((job.folder / "traces").glob("rank-1_6-8_*"))) == 1


def test_profiled_steps_are_not_timed_and_the_export_is_a_pause(job):
    job.ask(5, 8)
    job.begin("""
from trainer_sidecar.telemetry.sections import timer
export = torch.profiler.profile.export_chrome_trace
torch.profiler.profile.export_chrome_trace = lambda *arguments: (hold("export"), export(*arguments))
timer.publisher.should_time, timed = lambda step: True, []
for number in range(1, 11):
    timed += [number] if timer.timeline else []
    step(number, optimizers[:1])
assert timed == ([3, 4, 9, 10] if rank else list(range(3, 11))), timed
if rank == 0: hold("export")
""")
    job.pod.wait(lambda report: report.run.heartbeat and report.run.heartbeat.activity is Activity.SAVING, "the pause")
    job.release("export")
    assert steps_in(*job.finish()) == [5, 6, 7]


def test_the_scripts_own_profiler_comes_first(job):
    job.ask(2, 6, workers=("*",))
    theirs, ours = job.run("""
for number in range(1, 1 + 3 * rank): step(number)
with torch.profiler.profile() as profile:
    for number in range(1 + 3 * rank, 8): step(number)
assert sum(event.name == "aten::linear" for event in profile.events()) == 7 - 3 * rank
""")

    assert (theirs.state, theirs.note) == (TraceState.FAILED, "the script is running a profiler of its own")
    assert (steps_in(ours)[:2], ours.note) == ([2, 3], "the script started a profiler of its own")


def test_a_folder_that_cannot_be_made_does_not_stop_training(job):
    job.ask(2, 3, path=str(job.folder / "train.py/traces"))
    [trace] = job.run("for number in range(1, 5): step(number)")
    assert (trace.state, trace.note.split(":")[0]) == (TraceState.FAILED, "NotADirectoryError")


def test_a_matching_rank_runs_under_nsys_hears_the_stop_and_without_cuda_still_has_a_trace(job):
    job.install_nsys()
    job.ask(2, 4, options={"-t": "cuda,nvtx"})
    job.begin(f"assert ('RTJ_NSYS_REPORT' in os.environ) == rank{TRAINS.format(10**9, 'time.sleep(0.02)')}")
    job.pod.wait(lambda report: report.run.traces and report.run.traces[0].path, "the trace")
    job.pod.amend(stop=True)
    [trace] = job.finish()

    assert steps_in(trace) == [2, 3]
    assert list(job.folder.glob("checkpoints-1/epoch-*/manifest.json"))
    call = (job.folder / "nsys-call").read_text().split()
    assert {"--trace=cuda,nvtx", f"--output={job.folder}/traces/rank-1_2-4_%p.nsys-rep"} < set(call)


@pytest.mark.parametrize(("options", "warnings"), [({}, []), ({"bogus": "1"}, ["NsysFailed"])])
def test_the_rank_runs_once_and_its_exit_code_counts_whether_or_not_nsys_starts(job, options, warnings):
    job.install_nsys()
    job.ask(2, 4, options=options)
    (job.folder / "ran").write_text("")
    earlier = job.pod.report.warnings
    job.begin(f"if os.environ['RANK'] == '1': open('ran', 'a').write('once'); exit({STOPPED_EXIT_CODE})", prelude="")
    [failure] = job.pod.wait_until_ranks_end().failures

    assert (failure.rank, failure.exit_code, (job.folder / "ran").read_text()) == (1, STOPPED_EXIT_CODE, "once")
    assert [remark.reason for remark in job.pod.report.warnings if remark not in earlier] == warnings
