"""A simulation in which messages to the operator and to the pods can be late, repeated or lost.

Pod and node events are versioned, as in the operator's informers: they may come in any order, twice, or not until a
list. Each connection is a stream: its messages keep their order, but any of them may be late, repeated or dropped.
"""

import itertools
from collections import defaultdict

from rtj.policy.observed_state import PodLink
from tests.unit.policy.simulation import Simulation


class LaggingSimulation(Simulation):
    def __init__(self, **options):
        super().__init__(**options)
        self.prompt = True  # everything is delivered before each reconcile
        self.sent = []  # the desired states of each reconcile
        self._versions = itertools.count(1)
        self._published, self._seen = {}, {}  # (version, state) by ("pod", uid) or ("node", name)
        self._watch = []
        self._delivered_links, self._sent_links = {}, {}
        self._reports, self._desired_states = defaultdict(list), defaultdict(list)

    def observed(self):
        def seen(kind):
            return {key[1]: state for key, (_, state) in self._seen.items() if key[0] == kind and state}

        return self._observed_state(seen("pod"), self._delivered_links, seen("node"))

    def reconcile_once(self, killed_after_status=False):
        if self.prompt:
            self.deliver_all()
        changed = super().reconcile_once(killed_after_status)
        return (self.prompt and self.deliver_all()) or changed

    def restart_operator(self):
        self._delivered_links, self._sent_links, self.listening_since = {}, {}, self.now
        self._reports.clear()
        self._desired_states.clear()
        self._list()

    def publish(self):
        """Put what has changed on its way to the operator."""
        states = {("pod", uid): pod for uid, pod in self.pods.items()}
        states |= {("node", name): tuple(signals) for name, signals in self.signals.items()}
        for key in [*states, *(key for key in self._published if key not in states)]:
            if states.get(key) != self._published.get(key, (0, None))[1]:
                self._published[key] = next(self._versions), states.get(key)
                self._watch.append((key, self._published[key]))
        for uid, link in self.links.items():
            if uid in self.pods and link != self._sent_links.get(uid):
                self._sent_links[uid] = link
                self._reports[uid].append(link)

    def deliver(self, channel, index, fate):
        self.publish()
        streams = {"watch": {None: self._watch}, "reports": self._reports, "desired states": self._desired_states}[
            channel
        ]
        if waiting := [(uid, queue) for uid, queue in streams.items() if queue]:
            uid, queue = waiting[index % len(waiting)]
            position = index % len(queue) if channel == "watch" else 0
            message = queue[position] if fate == "repeated" else queue.pop(position)
            if fate != "lost":
                {
                    "watch": self._deliver_event,
                    "reports": self._deliver_report,
                    "desired states": self._deliver_desired_state,
                }[channel](uid, message)

    def deliver_all(self):
        before = dict(self._seen), dict(self._delivered_links)
        for uid, queue in self._desired_states.items():
            while queue:
                self._deliver_desired_state(uid, queue.pop(0))
        self._list()
        self._reports.clear()
        for uid, link in self.links.items():
            self._deliver_report(uid, link)
        return before != (self._seen, self._delivered_links)

    def _list(self):
        self.publish()
        self._seen = dict(self._published)

    def _deliver_event(self, _, event):
        key, (version, _) = event
        if version > self._seen.get(key, (0, None))[0]:
            self._seen[key] = event[1]

    def _deliver_report(self, uid, link):
        if link.lost_at is None:
            self._delivered_links[uid] = link
        elif uid in self._delivered_links:
            self._delivered_links[uid] = PodLink(self._delivered_links[uid].report, link.lost_at)

    def _deliver_desired_state(self, uid, desired):
        if self.is_linked(uid):
            self._apply_desired_state(self.pods[uid], desired)

    def _take_answer(self, uid):
        self.publish()
        self._seen["pod", uid] = self._published["pod", uid]

    def _relabel(self, pod):
        if pod.uid in self.pods:
            super()._relabel(pod)
        self._take_answer(pod.uid)

    def _delete(self, pod):
        if pod.uid in self.pods and not self.pods[pod.uid].deleting:
            self.delete(pod)
        self._take_answer(pod.uid)

    def _create(self, new, spec_hash):
        self._take_answer(super()._create(new, spec_hash).uid)

    def _send(self, desired_states):
        self.sent.append(desired_states)
        for uid, desired in desired_states.items():
            if uid in self._delivered_links and self._desired_states[uid][-1:] != [desired]:
                self._desired_states[uid].append(desired)
        return False
