"""Open MPI across pods, and what any launcher needs of an image."""

import pytest
import yaml

from tests.e2e.cluster import REPOSITORY, wait_for
from tests.jobs.steered import KILL


@pytest.mark.slow
def test_mpi_ranks_restart_warm_after_a_kill_and_lose_no_step_to_a_preemption(job):
    job.apply(("python", "trainer.py", "--mpi"), launcher={"kind": "MPI"}).wait_for_steps()
    pods = job.pod_uids()
    assert {(each["total"], each["host"]) for each in job.log("mpi")} == {(3, job.pod_name(n)) for n in range(3)}

    with job.recovering() as crash:
        job.run_in_rank(2, KILL)
    assert job.pod_uids() == pods
    with job.recovering() as preemption:
        job.cluster.faults.announce_preemption(job.node(0))  # the one that runs mpirun

    assert (crash["kind"], crash["rank"], crash["exitCode"]) == ("Crash", 2, 137)
    assert (preemption["kind"], preemption["stepsLost"]) == ("Preemption", 0)
    assert {each["warm"] for each in job.log("start")} == {True}
    assert job.finish()["restartsCounted"] == 1


def test_the_users_own_mpirun_runs_once_names_a_rank_that_aborts_and_lets_a_slow_save_end(job):
    command = (
        "echo $RTJ_ATTEMPT >> preamble; mpirun -x PASSED=yes python -m mpi4py messaging.py 'a b' && touch uploaded"
    )
    job.apply(("sh", "-c", command), replicas=2, nprocPerNode=2, launcher={"kind": "MPI", "mpi": {"processes": 3}})
    job.wait_for_steps()
    hosts = [each["host"] for each in sorted(job.log("start"), key=lambda each: each["rank"])]
    assert hosts == [job.pod_name(0), job.pod_name(0), job.pod_name(1)]
    assert [(each["size"], each["secret"], each["arguments"]) for each in job.log("start")] == [(3, "yes", ["a b"])] * 3

    with job.recovering() as crash:
        job.run_in_rank(2, "raise ValueError('bad batch')")
    job.wait_for_steps(attempt=2)
    with job.recovering() as preemption:
        job.evict(1)
    job.wait_for_steps(attempt=3)

    assert (crash["rank"], preemption["kind"]) == (2, "Preemption")
    assert "ValueError: bad batch" in crash["message"]
    assert job.log("step", attempt=3)[0]["step"] == job.log("step", attempt=2)[-1]["step"] + 1
    assert not (job.folder / "uploaded").exists()
    assert job.finish()["restartsCounted"] == 1
    assert (job.folder / "preamble").read_text().split() == ["1", "2", "3"]
    assert (job.folder / "uploaded").exists()


def test_an_image_whose_python_is_missing_or_too_old_fails_at_once(job):
    old = job.another("old")
    (old.folder / "python3").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Python 3.8.10\n')
    (old.folder / "python3").chmod(0o755)
    for each in (job, old):
        (each.folder / "sleep").symlink_to("/usr/bin/sleep")
        each.apply(("train",), replicas=1, container={"env": [{"name": "PATH", "value": f"/shared/{each.name}"}]})

    for each, ending in ((job, "as python3 or python"), (old, "only Python 3.8.10")):
        status = each.wait_for_phase("Failed")
        assert (status["conditions"][-1]["reason"], status["restartsCounted"]) == ("UnsuitableImage", 0)
        assert "no Python 3.10 or newer" in status["conditions"][-1]["message"]
        assert status["conditions"][-1]["message"].endswith(ending)


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ("torchrun", "trainer.py"),
        ("sh", "-c", "exec `python -c 'import sys; print(sys.prefix)'`/bin/torchrun trainer.py"),
        ("python", "-m", "torch.distributed.run", "trainer.py"),
        ("torchrun", "--no-python", "python", "trainer.py"),
        ("python", "-m", "trainer"),
        ("accelerate", "launch", "trainer.py"),
        ("sh", "-c", "pip --version && cd / && cd - && export PYTHONPATH=$PWD && torchrun trainer.py"),
    ],
    ids=["bare", "absolute", "module", "no python", "package", "accelerate", "shell"],
)
def test_a_command_as_people_write_it_trains_at_the_jobs_size_and_survives_a_crash(job, command):
    job.apply(command).wait_for_steps().run_in_rank(1, KILL)

    assert job.wait_for_recovery()["rank"] == 1
    assert [each["size"] for each in job.log("resumed")] == [3] * 6
    job.finish()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "process", "mpi", "xla"])
def test_the_example_of_each_launcher_succeeds(job, name):
    if name == "xla" and not (REPOSITORY / ".venv/xla").exists():
        pytest.skip("needs `make test-xla`")
    text = (REPOSITORY / f"examples/launchers/{name}.yaml").read_text()
    example = yaml.safe_load(text.replace(f"/shared/{name}", f"/shared/{job.name}/saved"))
    job.cluster.apply(example | {"metadata": {"name": job.name}})

    assert job.wait_for_phase("Succeeded")["attempt"] == 1
    wait_for(lambda: " loss " in (log := job.cluster.kubectl("logs", job.pod_name(0))) or "weights [" in log)
