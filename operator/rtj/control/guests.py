"""The guests, grouped by their owner."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from rtj.api.guests import Guest
from rtj.cluster.jobs import Job, Owner
from rtj.cluster.pods import Pod
from rtj.control.store import Store
from rtj.policy.guests import Record

_LINGER_SECONDS = 600.0  # a group's next pods keep off the nodes that its last were evicted from
_SLOW_SECONDS = 3600.0


class Ouster(NamedTuple):
    """A pod that is, or was, being evicted from a slow node."""

    node: str
    seen_at: float


@dataclass
class Group:
    guests: dict[str, Guest] = field(default_factory=dict)  # by uid
    record: Record = field(default_factory=Record)
    owner: Owner | None = None  # the object that its events are about
    job: Job | None = None  # what it is seen as, from its first pass on
    ousters: dict[str, Ouster] = field(default_factory=dict)  # by uid, from annotations, which every replica sees

    def nodes_to_shun(self, now: float) -> list[str]:
        return sorted({each.node for each in self.ousters.values() if now < each.seen_at + _SLOW_SECONDS})


class Groups:
    def __init__(self, mark: Callable[[str], None], on_pod_gone: Callable[[str], None]) -> None:
        self._mark, self._on_pod_gone = mark, on_pod_gone
        self.guests = Store(Guest.from_json, self._guest_changed)
        self.by_key: dict[str, Group] = {}

    def pod(self, uid: str) -> Pod | None:
        if (guest := self.guests.get(uid)) is None:
            return None
        return replace(guest.pod, node_rank=self.by_key[guest.pod.job_uid].record.node_ranks.get(uid, -1))

    def job_of(self, pod: Pod) -> Job | None:
        group = self.by_key.get(pod.job_uid)
        return group.job if group else None

    def keys_on(self, node: str) -> Iterator[str]:
        return (key for key, group in self.by_key.items() if any(g.pod.node == node for g in group.guests.values()))

    def forget_if_idle(self, key: str) -> float | None:
        """Return in how many seconds to try again."""
        if (group := self.by_key.get(key)) is None or group.guests:
            return None
        newest = max((each.seen_at for each in group.ousters.values()), default=0.0)
        if (left := newest + _LINGER_SECONDS - time.time()) > 0:
            return left
        del self.by_key[key]
        return None

    def _guest_changed(self, before: Guest | None, after: Guest | None) -> None:
        if before:
            del self.by_key[before.pod.job_uid].guests[before.pod.uid]
            self._mark(before.pod.job_uid)
        if after:
            group = self.by_key.setdefault(after.pod.job_uid, Group())
            group.guests[after.pod.uid] = after
            if after.is_on_slow_node and after.pod.node:
                group.ousters.setdefault(after.pod.uid, Ouster(after.pod.node, time.time()))
            else:
                group.ousters.pop(after.pod.uid, None)
            self._mark(after.pod.job_uid)
        elif before:
            self._on_pod_gone(before.pod.uid)
