"""What is read from a command's words, processes and last lines."""

import shlex
import time

import pytest

from trainer_sidecar.protocol.telemetry_file import RankEvidence
from trainer_sidecar.supervisor import output
from trainer_sidecar.supervisor.bootstrap import import_guard
from trainer_sidecar.supervisor.launchers import command
from trainer_sidecar.supervisor.stop_targets import Candidate, choose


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


def tree(*lines):
    """Each line is a parent's pid, then marks (h: a handler, i: imported torch, t: trains), then a command line."""
    for pid, line in enumerate(lines, start=1):
        parent, marks, *argv = shlex.split(line)
        evidence = RankEvidence.TRAINS if "t" in marks else RankEvidence.IMPORTED if "i" in marks else RankEvidence.NONE
        yield Candidate(pid, int(parent), tuple(argv), argv[0] == "python", "h" in marks, evidence)


SPAWNED = "python -c 'from multiprocessing.spawn import spawn_main'"
TRACKER = "python -c 'from multiprocessing.resource_tracker import main'"


@pytest.mark.parametrize(
    ("lines", "chosen"),
    [
        (["0 h python conda run python a.py", "1 - bash /tmp/x", "2 h python a.py", "3 h python a.py"], [3]),
        (["0 h python conda run python a.py", "1 t python a.py"], [2]),
        (["0 h uv run a.py", "1 - python a.py"], [2]),
        (["0 hi python torchrun a.py", "1 t python -u a.py", "1 ht python -u a.py", "2 h python -u a.py"], [2, 3]),
        (["0 hi python launch.py", "1 ht python a.py"], [2]),
        (["0 i python a.py", f"1 - {TRACKER}", f"1 ht {SPAWNED}", f"1 ht {SPAWNED}"], [3, 4]),
        (["0 hi python a.py", f"1 t {SPAWNED}", f"1 t {SPAWNED}"], [1]),
        (["0 ht python a.py", "1 ht python a.py"], [1, 2]),
        (["0 i python a.py", f"1 h {SPAWNED}", "1 h python -m wandb service"], [1]),
        (["0 h bash run.sh", "1 h ./train", "1 - tee log"], [2]),
        (["0 - sh -c x", "1 - sleep 9"], []),
    ],
    ids=[
        "conda run",
        "no handler below a wrapper",
        "uv run",
        "torchrun",
        "a launcher with torch",
        "mp.spawn",
        "mp.spawn with the only handler",
        "Lightning",
        "helpers",
        "no Python",
        "no script",
    ],
)
def test_who_gets_the_stop_signal(lines, chosen):
    assert choose(list(tree(*lines))) == chosen


ROOT_CAUSE = "Root Cause (first observed failure):\n[0]:\n  time : 1\n  host : a\n  rank      : 5 (local_rank: 1)\n"


@pytest.mark.parametrize(
    ("code", "tail", "failed"),
    [
        (1, ROOT_CAUSE + "  exitcode  : -9 (pid: 7)\n", (5, 137)),
        (1, ROOT_CAUSE + "  exitcode  : 1 (pid: 7)\n", (0, 1)),
        (1, "ProcessExitedException: process 1 terminated with signal SIGKILL\n", (1, 137)),
        (1, "CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGSEGV: 11>.\n", (0, 139)),
        (1, "CalledProcessError: Command '['ffmpeg']' died with <Signals.SIGKILL: 9>.\n", (0, 1)),
        (1, "run.sh: line 3:   71 Killed                  python a.py\n", (0, 137)),
        (1, "Killed\nTraceback (most recent call last):\nValueError\n", (0, 1)),
        (247, "", (0, 137)),
    ],
)
def test_a_signal_below_a_launcher_is_the_ranks_exit_code(code, tail, failed):
    assert output.failed_rank_and_code(0, code, tail, nproc=4) == failed


def test_another_copy_of_a_library_counts_only_where_it_would_win(tmp_path):
    site, ours, vendored = (tmp_path / name for name in ("site-packages", "ours", "site-packages/ray"))
    for each in (site, ours, vendored):
        each.mkdir()
        (each / "library.py").touch()
    files, earlier = {"library": str(site / "library.py")}, [str(site)]

    assert import_guard.first_shadowed_library([str(ours), *earlier], earlier, files) == "library"
    assert import_guard.first_shadowed_library([str(ours), *earlier], [*earlier, str(ours)], files) == "library"
    assert import_guard.first_shadowed_library([*earlier, str(ours)], earlier, files) is None
    assert import_guard.first_shadowed_library([str(vendored), "missing", *earlier], earlier, files) is None
    assert import_guard.first_changed_file(files.values(), time.time() + 1) is None
    assert import_guard.first_changed_file(files.values(), 0) == files["library"]
