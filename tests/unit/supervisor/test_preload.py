import inspect
import os
import sys

from trainer_sidecar.supervisor.forkserver.preload import _finding_modules_by_name, _recording_reads


def test_a_copy_of_the_environment_is_no_read_of_the_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")

    with _recording_reads() as reads:
        copies = dict(os.environ), {**os.environ}, os.environ.copy(), dict(os.environ.items())
        assert reads == set()
        os.environ.get("LOCAL_RANK")

    assert reads == {"LOCAL_RANK"}
    assert all(copy == dict(os.environ) for copy in copies)


def test_the_quick_way_to_a_module_finds_what_inspect_does_and_is_gone_afterwards():
    things = [sys._getframe(), eval("__import__('sys')._getframe()", {}), os.getenv, os, 1]
    getmodule, expected = inspect.getmodule, [inspect.getmodule(each) for each in things]

    with _finding_modules_by_name():
        assert [inspect.getmodule(each) for each in things] == expected

    assert inspect.getmodule is getmodule
