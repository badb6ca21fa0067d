import errno

import pytest

from trainer_sidecar.sidecar.peer_probe import MAX_PEERS, SILENT_ROUNDS, UnansweredRounds, probeable_addresses


def run_rounds(unanswered, rounds, code=None, on_time=True):
    """Without a code, each connect is still waiting at the end of its round."""
    for _ in range(rounds):
        unanswered.begin_round()
        if code:
            unanswered.connect_ended(OSError(code, "made up"))
        unanswered.end_round(on_time=on_time)
    return unanswered.is_conclusive


@pytest.mark.parametrize("code", [None, errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH])
def test_only_a_long_silence_is_conclusive(code):
    unanswered = UnansweredRounds()
    assert not run_rounds(unanswered, SILENT_ROUNDS - 1, code)
    assert run_rounds(unanswered, 1, code)


def test_one_refusal_starts_the_count_again():
    unanswered = UnansweredRounds()
    run_rounds(unanswered, SILENT_ROUNDS)
    assert not run_rounds(unanswered, 1, errno.ECONNREFUSED)
    assert not run_rounds(unanswered, SILENT_ROUNDS - 1)


@pytest.mark.parametrize("code", [errno.EMFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EPERM])
def test_local_errors_prove_nothing_either_way(code):
    unanswered = UnansweredRounds()
    assert not run_rounds(unanswered, 100, code)
    assert run_rounds(unanswered, SILENT_ROUNDS)
    assert run_rounds(unanswered, 100, code)


def test_rounds_in_which_the_sidecar_stalled_do_not_count():
    assert not run_rounds(UnansweredRounds(), 100, on_time=False)


def test_only_ip_literals_are_probed_each_once_and_not_too_many():
    addresses = ["127.0.0.2", "localhost", "", "::1", "127.1", "127.0.0.2:80", "::1%lo", "127.0.0.2"]
    assert probeable_addresses(addresses) == ["127.0.0.2", "::1"]
    assert len(probeable_addresses(f"127.0.0.{number}" for number in range(1, 200))) == MAX_PEERS
