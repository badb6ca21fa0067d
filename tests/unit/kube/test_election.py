import asyncio
import copy
import random

import pytest

from rtj.kube.election import LEASE_SECONDS, LeaderElection, NotLeaderError
from rtj.kube.errors import ApiError


class Cluster:
    """One Lease and a clock. `disturb` is called before each request arrives, and before its answer does."""

    def __init__(self):
        self.lease, self.version, self.now = None, 0, 0.0
        self.disturb = lambda: asyncio.sleep(0)

    def replica(self, name, offset=0.0):
        return LeaderElection(self, "rtj-system", name, lambda: self.now + offset)

    async def request(self, method, path, body=None):
        await self.disturb()
        if method != "POST" and self.lease is None:
            raise ApiError(404, {})
        if method != "GET":
            if self.lease and body["metadata"].get("resourceVersion") != str(self.version):
                raise ApiError(409, {})
            self.version += 1
            self.lease = {**body, "metadata": {"resourceVersion": str(self.version)}}
        answer = copy.deepcopy(self.lease)
        await self.disturb()
        return answer


@pytest.fixture
def cluster():
    return Cluster()


@pytest.fixture
def pair(cluster):
    leader, standby = cluster.replica("a"), cluster.replica("b", offset=1e6)
    assert asyncio.run(leader.try_to_win()) and not asyncio.run(standby.try_to_win())
    return leader, standby


def test_a_leader_that_renews_stays(cluster, pair):
    leader, standby = pair
    for _ in range(20):
        cluster.now += 2
        assert asyncio.run(leader.try_to_renew()) and not asyncio.run(standby.try_to_win())
    leader.require_lead()


def test_a_silent_leader_stops_before_the_standby_starts_and_stays_stopped(cluster, pair):
    leader, standby = pair
    cluster.now += LEASE_SECONDS - 1
    assert not leader.is_leading and not asyncio.run(standby.try_to_win())
    asyncio.run(leader.try_to_renew())
    with pytest.raises(NotLeaderError):
        leader.require_lead()

    cluster.now += 1
    assert asyncio.run(standby.try_to_win())


def test_nobody_waits_for_a_leader_that_has_resigned(pair):
    leader, standby = pair
    asyncio.run(leader.resign())

    assert not leader.is_leading and asyncio.run(standby.try_to_win())


def test_a_pods_next_process_takes_its_lease_at_once(cluster, pair):
    assert asyncio.run(cluster.replica("a").try_to_win())


def test_deleting_the_lease_makes_no_second_leader(cluster, pair):
    leader, standby = pair
    cluster.lease = None

    assert not asyncio.run(standby.try_to_win())
    asyncio.run(leader.try_to_renew())
    assert not leader.is_leading
    assert asyncio.run(cluster.replica("a").try_to_win()) or asyncio.run(standby.try_to_win())


@pytest.mark.parametrize("seed", range(10))
def test_two_never_lead_at_once_whatever_is_late_or_lost(cluster, seed):
    chance, leaders = random.Random(seed), set()
    replicas = {name: cluster.replica(name, chance.uniform(0, 1e6)) for name in "abc"}

    async def disturb():
        for _ in range(chance.choice([1, 1, 1, 1, 1, 3, 40])):
            await asyncio.sleep(0)
        if chance.random() < 0.1:
            raise ConnectionResetError

    async def live(name):
        while True:
            while not await replicas[name].try_to_win():
                pass
            while replicas[name].is_leading:
                await replicas[name].try_to_renew()
            replicas[name] = cluster.replica(name, chance.uniform(0, 1e6))

    async def scenario():
        lives = [asyncio.create_task(live(name)) for name in replicas]
        for _ in range(4000):
            cluster.now += chance.uniform(0, 0.5)
            leading = [name for name, each in replicas.items() if each.is_leading]
            assert len(leading) <= 1
            leaders.update(leading)
            await asyncio.sleep(0)
        assert not any(life.done() for life in lives)

    cluster.disturb = disturb
    asyncio.run(scenario())
    assert len(leaders) > 1
