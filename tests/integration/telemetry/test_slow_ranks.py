"""Real gloo ranks under a real supervisor. Load only adds time, so the least of a few steps is what is judged."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import Pod
from tests.waiting import wait_for

EXAMPLE = Path(__file__).parents[3] / "examples/nvrx/train.py"
NVRX = Path(sys.prefix) / "nvrx"
DELAY = 0.04
BUILT_IN = ("data", "forward", "backward", "optimizer")
SLOWED = {
    "ddp": BUILT_IN,
    "fsdp2": BUILT_IN,
    "options": ("data", "backward"),
    "reentrant": ("backward",),
    "closure": BUILT_IN[:3],
    "two losses": ("data",),
    "unwrapped": BUILT_IN,
    "compiled": ("data",),
    "training ddp": BUILT_IN[:3],
    "training fsdp2": BUILT_IN[:3],
}


class Job:
    def __init__(self, folder):
        self.script = shutil.copy(Path(__file__).with_name("cases.py"), folder / "train.py")
        command = ["python", "train.py", "--report-every=5", "--batch-size=8", "--steps=1000000"]  # for the example
        self.pod = Pod(folder, "pod", command, {"RTJ_NPROC_PER_NODE": "2", "PYTHONPATH": str(NVRX)})
        self._files = [folder / f"{rank}.json" for rank in range(2)]

    def run(self):
        self.pod.send_desired(report_seconds=0.5)
        self.pod.wait_until_ready()
        self.pod.begin(1)
        self.pod.wait(lambda report: report.run.failures or all(map(Path.exists, self._files)), "the cases")
        assert not self.pod.report.run.failures
        self.results = [json.loads(file.read_text()) for file in self._files]

    def slow_sections(self, case, names=BUILT_IN):
        least = {
            (rank, name): min(step[name] for step in results[case])
            for rank, results in enumerate(self.results)
            for name in names
        }
        return {key for key, seconds in least.items() if seconds > 0.8 * DELAY}


@pytest.fixture(scope="module")
def job():
    folder = Path(tempfile.mkdtemp(prefix="rtj-"))
    job = Job(folder)
    try:
        job.run()
        yield job
    finally:
        job.pod.close()
        print(job.pod.log)
        shutil.rmtree(folder)


@pytest.mark.parametrize(("loop", "place"), [(loop, place) for loop, places in SLOWED.items() for place in places])
def test_only_the_slow_section_of_the_slow_rank_grows(job, loop, place):
    assert job.slow_sections(f"{loop} {place}") == {(1, place)}


def test_the_wait_for_the_norm_of_sharded_gradients_is_in_no_section(job):
    assert job.slow_sections("fsdp2 clipping") == {(1, "optimizer")}


def test_a_users_section_has_its_own_time_and_no_wait(job):
    assert job.slow_sections("unwrapped talk", ["talk"]) == {(1, "talk")}
    assert job.slow_sections("unwrapped data", ["talk"]) == set()


def test_steps_that_evaluate_are_marked(job):
    assert [step["disturbed"] for step in job.results[1]["evaluating pause"]] == [True, False, True]


def test_saves_are_left_out_even_if_every_step_has_one(job):
    assert all(step["disturbed"] for step in job.results[1]["saving pause"])
    assert job.slow_sections("saving pause") == set()


def test_compiled_code_stays_whole_and_models_stay_clean(job):
    for results in job.results:
        assert (results["graphs"], results["clean"], results["unreliable before"], results["reduced"]) == (
            2,
            True,
            "",
            2,
        )


def test_a_model_can_be_pickled_while_it_is_evaluated(job):
    assert job.results[0]["clean in evaluation"]


def test_a_process_group_written_in_python_reaches_its_backend(job):
    assert job.results[0]["exchanged"] == [0, 1]


def test_the_supervisor_reports_intervals_until_it_is_told_not_to(job):
    def has_only_the_last_loop(report):
        timings = report.run.timings
        return timings and timings.first_step > 30

    timings = job.pod.wait(has_only_the_last_loop, "an interval").run.timings

    healthy, slow = timings.ranks
    assert (healthy.rank, slow.rank) == (0, 1)
    assert list(slow.sections) == [*BUILT_IN, "all"]
    assert min(slow.sections["forward"], slow.sections["all"], slow.compute_seconds) >= DELAY
    assert healthy.sections["forward"] < 0.8 * DELAY < healthy.step_seconds
    assert timings.unreliable_reason == "the model has collectives inside a compiled graph"
    job.pod.send_desired(report_seconds=0.0)
    job.pod.wait(lambda report: report.run.timings is None, "no interval")


@pytest.mark.skipif(not NVRX.exists(), reason="`make test` installs NVRx")
def test_the_reports_of_the_nvrx_example_reach_the_operator(job):
    shutil.copy(EXAMPLE, job.script)
    job.pod.send_desired(report_seconds=0.5)
    job.pod.begin(2)

    def has_reports(report):
        assert not report.run.failures
        return report.run.timings and all("nvrx/forward" in each.sections for each in report.run.timings.ranks)

    job.pod.wait(has_reports, "NVRx's sections")
    wait_for(lambda: "NVRx scores of forward" in job.pod.log, "the example's own scores")
