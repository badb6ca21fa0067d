import os
import signal
import threading

import pytest

from trainer_sidecar import procfs


def test_this_process_and_its_thread_are_read():
    stat = procfs.read_stat()

    assert (stat.pid, stat.parent, stat.is_zombie) == (os.getpid(), os.getppid(), False)
    assert stat.catches(signal.SIGINT) == callable(signal.getsignal(signal.SIGINT))
    assert not stat.catches(signal.SIGKILL)
    assert procfs.read_stat(os.getpid()).identity == stat.identity
    assert procfs.read_stat(os.getpid(), threading.get_native_id()).state == "R"


@pytest.mark.parametrize("name", ["python", "a b", "a) S 1 (b", ")", "", "a\nb"])
def test_any_name_leaves_the_other_fields_in_place(name):
    stat = procfs.parse_stat(f"7 ({name}) S {' '.join(map(str, range(4, 53)))}\n")

    assert stat == procfs.Stat(7, name, "S", 4, 12, 14 + 15, 16 + 17, 20, 22, 34, (48, 49))


def test_a_process_that_has_gone_or_a_short_line_gives_none():
    assert procfs.read_stat(2**22 + 1) is None
    assert procfs.parse_stat("7 (python) S 1 2\n") is None
