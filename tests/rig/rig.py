"""Runs one job on the rig. A thread carries out the policy's decisions, and each new pod gets a new node."""

import signal
import threading
import time
import uuid
from dataclasses import replace
from pathlib import Path

from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod, PodTermination
from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.manifests.pod import _launch_variables
from rtj.policy.decide import decide
from rtj.policy.observed_state import ClusterState, ObservedState, PolicySettings
from tests.rig.node import Node
from tests.waiting import PATIENCE, wait_for
from trainer_sidecar.protocol import snapshot_slots

_SPOT_NOTICE = NodeSignal(SignalKind.TAINT, "aws-node-termination-handler/spot-itn", text="NoSchedule")
_NODE_COUNT = 100
_TICK_SECONDS = 0.1


def template(command):
    return {"spec": {"containers": [{"name": "trainer", "image": "local", "command": [*map(str, command)]}]}}


def _merge_patch(target, patch):
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    merged |= {key: _merge_patch(merged.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


class Rig:
    """`spec` is the job's, without its template. The folder's path must be short enough for Unix sockets."""

    def __init__(self, folder, command, env, **spec):
        self.folder = folder
        self._document = {"template": template(command), **spec}
        self.spec = JobSpec.model_validate(self._document)
        self.status = JobStatus()
        self.events = []
        self.nodes = {}  # by pod uid, also of the pods that are gone
        self._pods = {}
        self._save_request = ""
        self._api_lock = threading.RLock()  # a test's change to the job or a pod comes between two passes
        self._env = {**env, **_launch_variables(self.spec)}
        self._uid, self._settings = str(uuid.uuid4()), PolicySettings()
        self._news, self._is_closed, self._error = threading.Event(), False, None
        self._thread = threading.Thread(target=self._operate, daemon=True)

    def __enter__(self):
        self._news.set()
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_closed = True
        self._thread.join()
        for node in self.nodes.values():
            node.kill()

    # What a test sees.

    @property
    def job(self):
        return Job("rig", "job", self._uid, self.spec, self.status, save_request=self._save_request)

    @property
    def pods(self):
        """The oldest pod of each node rank that is not being deleted."""
        return {pod.node_rank: pod for pod in reversed(list(self._pods.values())) if not pod.deleting}

    def node(self, node_rank):
        return self.nodes[self.pods[node_rank].uid]

    @property
    def run(self):
        """The first pod's part in the live attempt."""
        runs = (self.nodes[pod.uid].supervisor.report.run for pod in list(self._pods.values()) if pod.node_rank == 0)
        return next((run for run in runs if run and self.status.live and run.attempt == self.status.attempt), None)

    @property
    def step(self):
        """The steps that are finished, once the live attempt has made one."""
        run = self.run
        return run.progress.latest.step if run and run.progress and run.progress.latest else 0

    def snapshots(self):
        """The copies that the nodes hold."""
        orders = (node.supervisor.desired.snapshots for node in list(self.nodes.values()))
        files = (path for order in orders if order for path in Path(order.folder).glob("*/*"))
        return [copy for path in files if (copy := snapshot_slots.read_copy(path))]

    @property
    def warnings(self):
        """Those of the pods, by reason."""
        reports = (node.supervisor.report for node in self.nodes.values())
        return {each.reason: each.message for report in reports for each in report.warnings}

    @property
    def log(self):
        events = "".join(f"{when:.1f} {event.reason}: {event.message}\n" for when, event in self.events)
        return events + "".join(f"--- {node.name}\n{node.supervisor.log}" for node in self.nodes.values())

    def raise_error(self):
        """Raise what has ended the operator's thread, if anything has."""
        if self._error:
            raise self._error

    def wait(self, condition, what, incidents=None, timeout=PATIENCE):
        """Fail at once if the job ends first, or has more than so many incidents."""

        def look():
            self.raise_error()
            status, value = self.status, condition()
            assert incidents is None or len(status.incidents) <= incidents, status.incidents[-1].message
            assert value or not status.is_over, f"the job ended before {what}: {status.conditions[-1].message}"
            return value

        try:
            return wait_for(look, what, timeout, pause=0.05)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{[node.supervisor.report for node in self.nodes.values()]}") from None

    # What a test does.

    def patch(self, **spec):
        with self._api_lock:
            self._document = _merge_patch(self._document, spec)
            self.spec = JobSpec.model_validate(self._document)
        self._news.set()

    def request_save(self, token):
        self._save_request = token
        self._news.set()

    def delete_pod(self, pod):
        """As the API server and the kubelet would: SIGTERM now, and SIGKILL when the grace period ends."""
        with self._api_lock:
            self._change(pod, kill_time=time.time() + self.spec.grace_seconds)
            self.nodes[pod.uid].supervisor.process.send_signal(signal.SIGTERM)
        self._news.set()

    def preempt(self, node_rank):
        self.node(node_rank).signals = [_SPOT_NOTICE]
        self._news.set()

    # The operator and the kubelets.

    def _operate(self):
        requeue_time, next_second = None, time.time() + 1
        try:
            while not self._is_closed:
                has_news = self._news.wait(_TICK_SECONDS)
                self._news.clear()
                if time.time() >= next_second:
                    next_second = time.time() + 1
                    for node in self.nodes.values():
                        node.latest_report.tick()
                with self._api_lock:
                    assessment = self._assess_timings()
                    if self._sync_pods() or has_news or (requeue_time and time.time() >= requeue_time):
                        requeue_time = self._reconcile(assessment)
        except Exception as error:
            self._error = error

    def _assess_timings(self):
        """Ranks that share one GPU would look like stragglers, so only a subclass looks for any."""
        return

    def _reconcile(self, assessment):
        pods, now = list(self._pods.values()), time.time()
        links = {pod.uid: link for pod in pods if (link := self.nodes[pod.uid].link)}
        findings = {
            node.name: self._settings.signals.classify(node.signals) for node in self.nodes.values() if node.signals
        }
        decision = decide(
            ObservedState(
                self.job,
                pods,
                now,
                links,
                ClusterState(findings, _NODE_COUNT),
                settings=self._settings,
                assessment=assessment,
            )
        )
        if decision.status.to_json() != self.status.to_json() or decision.relabel or decision.delete or decision.create:
            self._news.set()
        self.status = JobStatus.model_validate(decision.status.to_json())
        self.events += [(now, event) for event in decision.events]
        dead = {pod.ip for pod in pods if self.nodes[pod.uid].off_since}
        for uid, orders in decision.desired_states.items():
            self.nodes[uid].order(orders, dead)
        for pod in decision.relabel:
            self._change(pod, node_rank=pod.node_rank)
        for pod in decision.delete:
            self.delete_pod(pod)
        for new in decision.create:
            self._create(new)
        if decision.suspend_job:
            self.patch(suspend=True)
        return decision.requeue_time

    def _create(self, new):
        uid, number, now = str(uuid.uuid4()), len(self.nodes) + 1, time.time()
        node = Node(self.folder, f"node{number}", self.spec.trainer["command"], self._env, self._news.set)
        self.nodes = {**self.nodes, uid: node}
        pod = Pod("rig", new.name, uid, self._uid, new.node_rank, new.first_attempt, self.spec.template_hash, now)
        self._pods[uid] = replace(pod, node=node.name, ip=f"127.0.0.{number}", scheduled_at=now, started_at=now)

    def _sync_pods(self):
        """Do the kubelets' work on pods that are deleted or have exited. Return whether any pod changed."""
        before = dict(self._pods)
        for pod in before.values():
            node = self.nodes[pod.uid]
            if pod.deleting and time.time() >= pod.kill_time:
                node.kill()
            if (code := node.exit_code) is not None and pod.deleting:
                del self._pods[pod.uid]
            elif code is not None:
                self._change(pod, termination=PodTermination(code, "Error" if code else "Completed"), all_ended=True)
        return self._pods != before

    def _change(self, pod, **changes):
        self._pods[pod.uid] = replace(self._pods[pod.uid], **changes)
