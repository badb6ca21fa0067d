"""A full volume, and the example's weights after three kinds of fault."""

import re

import yaml

from tests.e2e.cluster import REPOSITORY, wait_for
from tests.e2e.jobs import manifest
from tests.jobs.steered import KILL, STORAGE_ALONE


def test_a_full_volume_is_an_event_and_training_goes_on(job):
    small = manifest(
        job.name, replicas=1, checkpoint={"path": "/small/run", "interval": "1h", "snapshots": STORAGE_ALONE}
    )
    pod = small["spec"]["template"]["spec"]
    pod["volumes"].append({"name": "small", "emptyDir": {"medium": "Memory", "sizeLimit": "2Mi"}})
    pod["containers"][0]["volumeMounts"].append({"name": "small", "mountPath": "/small"})
    job.cluster.apply(small)
    saved = job.wait_for_steps().save()

    job.run_in_rank(0, "os.system('head -c 4000000 /dev/zero > /small/filler'); training.save()")

    assert "No space left" in job.wait_for_event("CheckpointFailed")["message"]
    job.wait_for_more_steps()
    job.run_in_rank(0, KILL)
    job.wait_for_recovery()
    assert job.log("resumed", attempt=2)[0]["step"] == saved

    # Left full, the deleted pod would keep its GPU while it retries its last save.
    job.cluster.kubectl("exec", job.pod_name(0), "--", "rm", "/small/filler")
    assert job.wait_for_steps(attempt=2).save() > saved


def test_the_example_ends_bit_identical_after_a_crash_a_power_off_and_a_preemption(job):
    cluster = job.cluster
    example = yaml.safe_load((REPOSITORY / "examples/gpt/job.yaml").read_text())
    example["metadata"]["name"] = job.name
    example["spec"]["checkpoint"]["path"] = f"/shared/{job.name}/checkpoints"
    example["spec"]["checkpoint"]["snapshots"] = {"overhead": 1}  # at every step, however busy the machine is
    trainer = example["spec"]["template"]["spec"]["containers"][0]
    trainer["args"] = ["--steps=240"]

    def output():
        job.wait_for_phase("Succeeded", timeout=240)
        text = cluster.kubectl("logs", job.pod_name(0))
        job.delete()
        return text

    cluster.apply(example)
    wait_for(lambda: list(job.folder.glob("checkpoints/*/manifest.json")), 120, "a checkpoint")
    cluster.kubectl("exec", job.pod_name(1), "--", "pkill", "-KILL", "--full", "^[^ ]*python[^ ]* -u .*train.py")
    crash, lost = job.wait_for_recovery(1), job.node(2)
    job.wait_for_status(lambda status: status["step"] > status["checkpointStep"] + 5, "steps that are not saved")
    cluster.faults.power_off(lost)
    loss = job.wait_for_recovery(2)
    cluster.faults.heal(lost)
    cluster.faults.announce_preemption(job.node(1))
    job.wait_for_recovery(3)
    disturbed = output()
    del example["spec"]["checkpoint"]
    trainer["args"].append("--pace=0")
    cluster.apply(example)
    undisturbed = output()

    [weights] = re.findall("weights sha256 .*", undisturbed)
    assert weights in disturbed
    assert (loss["kind"], disturbed.count("from memory")) == ("NodeLost", 2)
    assert max(crash["stepsLost"], loss["stepsLost"]) <= 2
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", undisturbed)]
    assert losses[-1] < losses[0] / 2
