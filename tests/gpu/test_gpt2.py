"""The main job. On a GPU, GPT-2 has its real size. On CPUs it is small, and two of the faults are acted out."""

import re
from collections import Counter

import pytest

from tests.gpu.journal import SCRIPT, Journal, under_torchrun
from tests.gpu.machine import BACKEND, ON_GPU, POD_ENV

RANKS = 2
BATCH = 1 if ON_GPU else 4  # so that the ranks of all four jobs fit in 80 GB
PATIENCE = 200  # seconds; the first attempt compiles
# A snapshot as often as they can be sent, and no save but the preemption's, so that each restart has one source.
CHECKPOINT = {"interval": "1h", "snapshots": {"overhead": 0.5}}


def train_until_a_snapshot_is_whole(job, attempt):
    def is_whole():
        run = job.run
        if not (run and run.attempt == attempt and run.heartbeat and run.heartbeat.steps >= (2 if ON_GPU else 5)):
            return False
        copies = Counter(copy.header.snapshot_id.step for copy in job.snapshots())
        return any(step > run.progress.resumed_step and count == 2 * RANKS for step, count in copies.items())

    job.wait(is_whole, f"a snapshot of attempt {attempt}, on the peers too", attempt - 1, PATIENCE)


@pytest.mark.parametrize(
    "compiled", [[], pytest.param(["--compile"], marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp2", marks=pytest.mark.slow)])
def test_it_learns_through_five_faults_and_ends_as_under_plain_torchrun(
    start_job, folder, record_property, parallel, compiled
):
    arguments, journal = ["--deterministic", "--batch", BATCH, "--parallel", parallel, *compiled], Journal(folder)
    checkpoint = {"path": str(folder / "checkpoints"), **CHECKPOINT}
    job = start_job("python", SCRIPT, folder, *arguments, replicas=RANKS, checkpoint=checkpoint)

    def finish_after_a_power_off():
        (folder / "finish").touch()
        job.node(0).power_off()

    faults = [
        lambda: journal.cause("kill", 1),
        lambda: journal.cause("illegal-access", 0),
        lambda: journal.cause("stuck", 1),
        lambda: job.preempt(1),
        finish_after_a_power_off,
    ]
    for attempt, fault in enumerate(faults, 1):
        train_until_a_snapshot_is_whole(job, attempt)
        fault()
        job.wait(lambda: job.status.attempt > attempt, "the restart", attempt)  # noqa: B023
    job.wait(lambda: job.status.is_over, "the end", len(faults), PATIENCE)
    [finished] = journal.of("finished")

    calm = Journal(folder / "calm")
    calm.folder.mkdir()
    with under_torchrun(calm.folder, RANKS, [*arguments, "--steps", finished["step"]], POD_ENV) as torchrun:
        assert torchrun.wait() == 0

    print((folder / "journal-0").read_text(), (calm.folder / "journal-0").read_text(), sep="\n")
    incidents, steps = job.status.incidents, journal.of("step")
    seconds_to_name = incidents[2].time - journal.of("fault", 1)[-1]["time"]
    losses = steps[0]["loss"], steps[-1]["loss"]
    figures = {"steps": finished["step"], "first_loss": losses[0], "last_loss": losses[1]}
    figures |= {"weights": finished["weights"], "weights_under_torchrun": calm.of("finished")[0]["weights"]}
    figures |= {"seconds_to_name": round(seconds_to_name, 1), "step_seconds": min(finished["step_seconds"])}
    for name, value in figures.items():
        record_property(name, value)
    assert job.status.phase == "Succeeded"
    assert [(each.kind, each.rank, each.cause) for each in incidents] == [
        ("Crash", 1, "Unknown"),
        ("Crash", 0, "Code"),
        ("Hang", 1, "Unknown"),
        ("Preemption", 1, "Preemption"),
        ("NodeLost", 0, "Node"),
    ]
    assert "illegal memory access" in incidents[1].message
    assert ("its GPU has been stuck" if ON_GPU else "it is deadlocked") in incidents[2].message
    assert seconds_to_name < 60

    assert set(re.findall(r"starting 1 rank\(s\) (\w+)", job.log)) == {"warm"}
    assert {(each["backend"], each["ranks"]) for each in journal.of("joined")} == {(BACKEND, RANKS)}
    assert job.warnings.keys() <= {"SnapshotsNotShared"}, job.warnings  # a rank may outlive its peer for some steps
    assert all("illegal memory access" in line for line in re.findall(r"rtj: this rank's.*", job.log))
    logs = "".join(node.supervisor.log for node in job.nodes.values())
    resumed = sorted((int(step), source) for step, source in re.findall(r"at step (\d+) from (memory|/)", logs))
    assert [source for _, source in resumed] == ["memory", "memory", "memory", "/", "memory"]

    assert not ON_GPU or journal.of("built")[0]["parameters"] == 124_439_808
    assert losses[1] < 0.85 * losses[0]
    assert finished["weights"] == calm.of("finished")[0]["weights"]
    compilations = calm.of("step")[-1]["compilations"]
    assert bool(compilations["graphs"]) == bool(compiled)
    assert [each["compilations"] for each in steps] == [compilations] * len(steps)
