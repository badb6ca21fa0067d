"""The commands that act on a job, against the real policy. Simulated time passes whenever a command sleeps."""

from types import SimpleNamespace

import pytest

from rtj.api import names
from rtj.cli import actions, profile
from tests.unit.cli.fake_cluster import merge, run
from tests.unit.policy.annotated import AnnotatedSimulation
from trainer_sidecar.protocol.profiling import Trace


class SimulatedJob:
    """A training job. In each sleep of the command, its ranks do as asked, or the next of `scripted` runs instead."""

    def __init__(self, patch, **options):
        self.sim = AnnotatedSimulation.training(**{"checkpoint": {"path": "/shared/run"}, **options})
        self.scripted, self.events, self.patches, self.api_error = [], [], 0, None
        self._saves = options.get("uses_training", True)
        if self._saves:
            self.sim.can_save()
        else:
            for pod in self.sim.running():
                self.sim.heartbeat(pod)
        self.sim.step(6)
        self._request = ""
        clock = SimpleNamespace(sleep=self._pause, monotonic=lambda: self.sim.now, time=lambda: self.sim.now)
        patch.setattr(actions, "time", clock)
        patch.setattr(profile, "time", clock)

    def rtj(self, *arguments):
        return run(self._answer, arguments[0], "job", *arguments[1:])

    def _answer(self, method, path, body, query):
        if self.api_error:
            return self.api_error
        if path.endswith("/events"):
            return self.events
        if method == "PATCH":
            self.patches += 1
            merge(self.sim.spec, body.get("spec", {}))
            merge(self.sim.annotations, body["metadata"].get("annotations", {}))
            self.sim.reconcile()
        return self.sim.body()

    def _pause(self, seconds):
        sim = self.sim
        if self.scripted:
            sim.now += 1
            self.scripted.pop(0)()
            sim.reconcile()
            return
        sim.warm_up()
        if any(sim.told_to_stop()):
            sim.save_and_stop() if self._saves else [sim.exit(pod, 143) for pod in sim.running()]
        sim.step()
        request = sim.annotations.get(names.SAVE_REQUEST_ANNOTATION, "")
        if request != self._request and sim.running() and sim.run(sim.running()[0]).progress:
            self._request = request
            sim.save()

    def crash_and_drop_the_request(self):
        self._request = self.sim.annotations[names.SAVE_REQUEST_ANNOTATION]
        self.sim.crash()


@pytest.fixture
def job(monkeypatch):
    return SimulatedJob(monkeypatch)


def test_checkpoint_waits_for_the_save_and_says_its_step(job):
    result = job.rtj("checkpoint")

    assert (result.code, result.out) == (0, "job saved step 17 in /shared/run.\n")
    assert job.sim.saved_step == 17


def test_checkpoint_asks_again_when_a_crash_takes_the_request_with_it(job):
    job.scripted = [job.crash_and_drop_the_request]

    result = job.rtj("checkpoint")

    assert (job.patches, result.out) == (2, f"job saved step {job.sim.saved_step} in /shared/run.\n")


def test_checkpoint_reports_a_new_failure_and_not_an_old_one(job):
    job.events = [{"metadata": {"name": "a"}, "message": "long ago"}]
    failure = {"metadata": {"name": "b"}, "message": "Could not save step 17: \x1b]0;No space left"}
    job.scripted = [lambda: None, lambda: job.events.append(failure)]

    result = job.rtj("checkpoint")

    assert result.code == 1 and "No space left" in result.err
    assert "long ago" not in result.err and "\x1b" not in result.err


def test_checkpoint_says_why_a_script_cannot_save(monkeypatch):
    plain, pathless = SimulatedJob(monkeypatch, uses_training=False), SimulatedJob(monkeypatch, checkpoint={})
    pathless.sim.can_save(False)
    pathless.sim.step(6)

    assert "saves only by its own logic" in plain.rtj("checkpoint").err
    assert "set spec.checkpoint.path" in pathless.rtj("checkpoint").err
    assert plain.patches == pathless.patches == 0


def test_restart_says_what_was_saved_and_waits_for_training(job):
    result = job.rtj("restart")

    assert result.out == "All ranks saved at step 16.\njob is running attempt 2 on 3 pods.\n"
    assert job.sim.status.step > 16


def test_restart_now_says_what_was_lost(job):
    assert "without a save, so training falls back to the start" in job.rtj("restart", "--now").out
    assert (job.sim.status.attempt, job.sim.saved_step) == (2, 0)


def test_restart_warns_of_a_script_that_rtj_does_not_save(monkeypatch):
    result = SimulatedJob(monkeypatch, uses_training=False).rtj("restart")

    assert result.code == 0 and "gets SIGTERM" in result.err and "attempt 2" in result.out


def test_suspend_and_resume_wait_and_can_be_repeated(job):
    assert [job.rtj("suspend").out for _ in range(2)] == ["job is suspended, saved at step 16.\n"] * 2
    assert [job.rtj("resume").out for _ in range(2)] == ["job is running attempt 2 on 3 pods.\n"] * 2
    assert job.patches == 2


def test_suspend_reports_steps_that_were_not_saved(job):
    job.scripted = [lambda: [job.sim.exit(pod, 137) for pod in job.sim.running()]]

    assert job.rtj("suspend").out == "job is suspended at step 16, which is not saved. It has no checkpoint.\n"


@pytest.mark.parametrize("command", ["checkpoint", "restart", "suspend", "profile"])
@pytest.mark.parametrize("flag", ["--wait=false", "--no-wait"])
def test_no_wait_only_makes_the_request(job, command, flag):
    now = job.sim.now

    result = job.rtj(command, flag)

    assert (result.code, result.out[:6], job.patches, job.sim.now) == (0, "Asked ", 1, now)


def suspended(sim):
    sim.spec["suspend"] = True


def short_of_a_pod(sim):
    sim.remove(sim.pod(1))
    sim.reconcile()


@pytest.mark.parametrize(
    ("prepare", "commands", "words"),
    [
        (suspended, "checkpoint restart profile", "rtj resume job"),
        (AnnotatedSimulation.finish, "checkpoint restart suspend resume profile", "has succeeded"),
        (short_of_a_pod, "restart", "restarting already"),
    ],
)
def test_a_job_in_the_wrong_state_is_left_unchanged_and_the_reason_given(job, prepare, commands, words):
    prepare(job.sim)

    for command in commands.split():
        result = job.rtj(command)
        assert (result.code, result.out, job.patches) == (1, "", 0) and words in result.err


def test_a_timeout_fails_and_leaves_the_request(job):
    job.scripted = [lambda: None] * 5

    result = job.rtj("suspend", "--timeout", "3s")

    assert result.code == 1 and "After 3 s, job has yet to be suspended" in result.err
    assert job.sim.spec["suspend"]


def test_a_wait_outlasts_an_outage_but_not_the_job(job):
    job.scripted = [lambda: setattr(job, "api_error", (503, "busy")), lambda: setattr(job, "api_error", None)]
    assert job.rtj("suspend").code == 0

    job.scripted = [lambda: setattr(job, "api_error", (404, "gone"))]
    assert "was deleted meanwhile" in job.rtj("resume").err


def test_profile_picks_steps_to_come_and_says_where_the_traces_are(job):
    def trace():
        steps = job.sim.spec["profiling"]["steps"]
        written = Trace(1, steps["start"], steps["stop"], "/shared/run/profiles/a b.json", first_step=20, last_step=22)
        job.sim.report_run(job.sim.pod(1), traces=(written,))

    job.scripted = [trace]

    result = job.rtj("profile", "--rank", "1")

    steps, pod = job.sim.spec["profiling"]["steps"], job.sim.pod(1).name
    assert 16 + 3 < steps["start"] == steps["stop"] - 3 < 30
    assert result.out.split()[4:] == ["rank-1", "20-22", pod, "/shared/run/profiles/a", "b.json"]
    assert f"kubectl cp 'ns/{pod}:/shared/run/profiles/a b.json'" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--rank", "7"], "No pattern matches a worker"),
        (["--rank", "0-3"], "names no rank"),
        (["--rank", "first"], "names no rank"),
        (["--start", "5"], "is past step 5"),
        (["--path", "traces"], "begin it with /"),
        (["--timeout", "soon"], "is not a duration"),
    ],
)
def test_profile_names_what_is_wrong(job, arguments, words):
    result = job.rtj("profile", *arguments)

    assert result.code == 1 and words in result.err


def test_profile_needs_a_start_where_steps_are_not_seen(monkeypatch):
    job = SimulatedJob(monkeypatch, uses_training=False)

    assert "pass --start" in job.rtj("profile").err
    assert job.rtj("profile", "--start", "50", "--rank", "0,rank-2", "--no-wait").code == 0
    assert job.sim.spec["profiling"] == {"workers": ["rank-0", "rank-2"], "steps": {"start": 50, "stop": 53}}
