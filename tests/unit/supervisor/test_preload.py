import os

from trainer_sidecar.supervisor.bootstrap.preload import _recording_reads


def test_a_copy_of_the_environment_is_no_read_of_the_rank(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")

    with _recording_reads() as reads:
        copies = dict(os.environ), {**os.environ}, os.environ.copy(), dict(os.environ.items())
        assert reads == set()
        os.environ.get("LOCAL_RANK")

    assert reads == {"LOCAL_RANK"}
    assert all(copy == dict(os.environ) for copy in copies)
