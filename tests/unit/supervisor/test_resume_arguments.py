import shlex

import pytest

from trainer_sidecar.supervisor.launchers import command


@pytest.mark.parametrize(
    ("arguments", "variables", "words"),
    [
        ("out out/000040.pt", {}, ["out/000040.pt"]),
        ("--resume_from_checkpoint=out/checkpoint-500 --seed 71", {}, ["out/checkpoint-500"]),
        ("fit ckpt_path=logs/epoch=3-step=90.ckpt", {}, ["logs/epoch=3-step=90.ckpt"]),
        ("--resume --start-step 40", {}, ["--resume", "40"]),
        ("", {"RESUME_FROM": "s3://bucket/run/7", "OLDPWD": "/"}, ["s3://bucket/run/7"]),
        ("--name run-1767 --out logs/pod-a --node-rank 3 --wandb-resume allow --data shard_4.pt train_9.pt", {}, []),
    ],
)
def test_only_plain_signs_of_a_checkpoint_are_compared(arguments, variables, words):
    assert command.resume_arguments(shlex.split(arguments), variables) == words


def test_a_path_with_nothing_in_it_is_no_checkpoint_and_the_pods_name_no_difference(tmp_path):
    (tmp_path / "step-1").mkdir()
    (tmp_path / "step-2").mkdir()
    (tmp_path / "step-2/a.pt").write_text("weights")
    words = ["step-1", "step-2", "step-2/a.pt", "b.pt", "40", "s3://b/k"]

    assert command.existing_resume_arguments(words, str(tmp_path)) == ["step-2", "step-2/a.pt", "40", "s3://b/k"]
    assert command.without_hostname(["job-1/job-12.pt"], "job-1") == ("$HOSTNAME/job-12.pt",)
