from rtj.policy.stragglers.scorer import PodTimings, RoundCollector
from trainer_sidecar.protocol.timings import Timings


def offer(rounds, *intervals):
    """Offer timings, each given as (node rank, first step, last step). Return the rounds that they end."""
    ended = [rounds.offer(PodTimings("node", pod, Timings(first, last, ()))) for pod, first, last in intervals]
    return [{entry.node_rank: entry.timings.last_step for entry in entries} for entries in ended if entries]


def test_a_round_ends_with_its_last_pod_and_repeats_count_once():
    intervals = (0, 1, 10), (0, 1, 10), (1, 1, 11), (0, 1, 10), (1, 1, 11)
    assert offer(RoundCollector(1, 2), *intervals) == [{0: 10, 1: 11}]


def test_an_operator_that_begins_to_listen_between_two_pods_does_not_stay_an_interval_apart():
    intervals = (1, 1, 10), (0, 11, 20), (1, 11, 20), (0, 21, 30), (1, 21, 30)
    assert offer(RoundCollector(1, 2), *intervals) == [{0: 20, 1: 20}, {0: 30, 1: 30}]


def test_most_pods_make_a_round_one_interval_late_and_a_few_make_none():
    intervals = (0, 1, 10), (1, 1, 10), (0, 11, 20)
    assert offer(RoundCollector(1, 3), *intervals) == [{0: 10, 1: 10}]
    assert offer(RoundCollector(1, 4), *intervals) == []
