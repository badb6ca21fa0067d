"""Telling a kill for memory from other kills, with files in the place of the kernel's."""

import asyncio
import os

import pytest

from trainer_sidecar.cgroup import oom_kills
from trainer_sidecar.protocol.pod import DesiredAttempt, DesiredPodState
from trainer_sidecar.supervisor import attempt as attempt_module
from trainer_sidecar.supervisor.worker_group import WorkerGroup

V2 = "cgroup2 cgroup2 rw", "memory.events", "oom 9\noom_kill {}\noom_group_kill 7\n"
V1 = "cgroup cgroup rw,memory", "memory.oom_control", "oom_kill_disable 0\nunder_oom 0\noom_kill {}\n"


def make_cgroup(folder, version, line, root, below, pid=None):
    """Return a function that sets the count."""
    mount, name, text = version
    (folder / "cgroup").write_text(f"3:cpu:/elsewhere\n{line}\n")
    (folder / "mountinfo").write_text(f"40 36 0:36 {root} {folder}/fs ro,relatime shared:5 - {mount}\n")
    own = folder / "fs" / below
    own.mkdir(parents=True)
    (own / "cgroup.procs").write_text(f"{pid or os.getpid()}\n")
    return lambda count: (own / name).write_text(text.format(count))


@pytest.mark.parametrize(
    "layout",
    [(V2, "0::/", "/", ""), (V2, "0::/pods/a", "/", "pods/a"), (V1, "4:memory:/pods/a", "/pods/a", "")],
    ids=["v2", "v2 with the host's tree", "v1"],
)
def test_the_containers_own_count_is_found(tmp_path, layout):
    make_cgroup(tmp_path, *layout)(2)
    assert oom_kills(tmp_path) == 2


def test_another_cgroups_count_is_not_taken(tmp_path):
    make_cgroup(tmp_path, V2, "0::/", "/", "", pid=os.getpid() + 1)(2)
    assert oom_kills(tmp_path) is None
    assert oom_kills(tmp_path / "missing") is None


@pytest.mark.parametrize(("count", "code", "expected"), [(3, 137, True), (2, 137, False), (3, 1, False)])
def test_a_kill_is_for_memory_if_the_count_rose_during_the_attempt(tmp_path, monkeypatch, count, code, expected):
    set_count = make_cgroup(tmp_path, V2, "0::/", "/", "")
    monkeypatch.setattr(attempt_module, "oom_kills", lambda: oom_kills(tmp_path))

    async def fail():
        desired, workers = DesiredPodState("job", 0, 1, DesiredAttempt(1, "127.0.0.1", 1)), WorkerGroup(tmp_path)
        attempt = attempt_module.Attempt(desired, workers, None, tmp_path, lambda: None)
        set_count(2)
        attempt.start()
        worker = attempt.add_worker(0, stderr=2)
        worker.stderr.close_inlet()
        set_count(count)
        workers.on_exit(worker, code)
        return attempt.report().failures[0]

    assert asyncio.run(fail()).out_of_memory == expected
