"""The lock file with which torch guards the build of an extension."""

import pytest

from tests.waiting import wait_for

BUILDS = """
import os, signal
from torch.utils.file_baton import FileBaton

baton = FileBaton("lock")
if not baton.try_acquire():
    open("waits", "w").close()
    baton.wait()
elif os.path.exists("die"):
    os.remove("die")
    os.kill(os.getpid(), signal.SIGKILL)
else:
    open("built", "w").close()
    baton.release()
assert os.path.exists("built")
"""
DIES_AS_IT_TAKES_THE_LOCK = """
import os, signal

def open_and_die(path, *arguments, real=os.open):
    descriptor = real(path, *arguments)
    if path == "lock" and os.environ["RTJ_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return descriptor

os.open = open_and_die
"""


@pytest.fixture
def pod(start_pod, folder):
    """A rank of its first attempt was killed in the build, and the other waited for it."""
    (folder / "train.py").write_text(BUILDS)
    (folder / "die").touch()
    pod = start_pod("python", "train.py", RTJ_NPROC_PER_NODE="2")
    pod.wait_until_ready()
    pod.begin(1)
    pod.wait(lambda report: report.run.failures, "the kill")
    return pod


def test_the_next_attempt_builds_what_a_killed_rank_left_locked(pod, folder):
    assert pod.train(2).failures == ()
    assert not (folder / "lock").exists()


def test_a_rank_that_is_killed_just_as_it_takes_the_lock_holds_up_no_later_one(start_pod, folder):
    (folder / "train.py").write_text(DIES_AS_IT_TAKES_THE_LOCK + BUILDS)
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()
    assert pod.train(1).failures and (folder / "lock").exists()

    assert pod.train(2).failures == ()


def test_a_lock_that_another_pod_has_taken_since_is_waited_for(pod, folder):
    pod.send_desired(attempt=None)
    pod.wait_until_ranks_end()
    (folder / "other").touch()
    (folder / "other").replace(folder / "lock")
    for name in ("waits", "built"):
        (folder / name).unlink(missing_ok=True)

    pod.begin(2)
    wait_for((folder / "waits").exists, "a rank to wait")

    assert (folder / "lock").exists()
    assert not (folder / "built").exists()
