"""Files that are copied into the shared folder become writable for pods, whose users are all "others" to the host."""

import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from rtj.sandbox import processes, sandbox
from rtj.sandbox.layout import SandboxFolder
from tests.waiting import wait_for


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def make(path, mode):
    path.parent.mkdir(0o755, parents=True, exist_ok=True)
    path.touch()
    path.chmod(mode)
    return path


def watchers_of(shared):
    def names_it(path):
        try:
            return os.fsencode(shared) in path.read_bytes().split(b"\0")
        except OSError:
            return False

    return [path for path in Path("/proc").glob("[0-9]*/cmdline") if names_it(path)]


@pytest.fixture
def shared(tmp_path):
    folder = SandboxFolder(tmp_path)
    make(folder.shared / "from-the-last-time", 0o644)
    folder.state.path.mkdir()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as control_plane:
        folder.process_record.write_text(processes.identity(control_plane.pid))
        sandbox.start_share_watcher(folder)
        yield folder.shared
        assert watchers_of(folder.shared)
        control_plane.kill()
    wait_for(lambda: not watchers_of(folder.shared), "the watcher to end with the sandbox")


def test_only_files_that_are_copied_in_become_writable(shared, tmp_path):
    modes = {"train.py": 0o644, "deep/er/run.sh": 0o755, "key": 0o600, "frozen": 0o444}
    for name, mode in modes.items():
        make(tmp_path / "project" / name, mode)
    outside = make(tmp_path / "outside" / "file", 0o644)
    (shared / "to-a-folder").symlink_to(outside.parent)
    (shared / "to-a-file").symlink_to(outside)
    (shared / "same-file").hardlink_to(outside)

    for option in ("-r", "-a"):
        subprocess.run(["cp", option, tmp_path / "project", shared / option], check=True)

    expected = {".": 0o777, "deep/er": 0o777, **modes, "train.py": 0o666, "deep/er/run.sh": 0o777}
    for copy in (shared / "-r", shared / "-a"):
        wait_for(lambda copy=copy: {name: mode_of(copy / name) for name in expected} == expected, "the modes")
    assert mode_of(shared / "from-the-last-time") == 0o666
    assert (mode_of(outside), mode_of(outside.parent)) == (0o644, 0o755)
