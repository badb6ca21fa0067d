"""A simulated cluster around the real policy: it carries out decisions, and its pods follow their desired states.

Nothing happens by itself. A test changes something, and calls `reconcile`.
"""

import itertools
from dataclasses import replace

from rtj.api.spec import JobSpec
from rtj.api.status import JobStatus
from rtj.cluster.jobs import Job
from rtj.cluster.pods import Pod, PodTermination
from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy.decide import decide
from rtj.policy.observed_state import ClusterState, ObservedState, PodLink, PolicySettings
from trainer_sidecar.protocol.heartbeat import Activity, CollectiveCounts, Heartbeat, RankState
from trainer_sidecar.protocol.pod import AttemptReport, HeldSnapshot, PodReport, RankFailure, StepMark, TrainingProgress

SPOT = "aws-node-termination-handler/spot-itn"
VICTIM = "Traceback (most recent call last):\nRuntimeError: Connection closed by peer [10.0.0.2]:4242"
ECC = "Traceback (most recent call last):\nRuntimeError: CUDA error: uncorrectable ECC error encountered"
TEMPLATE = {"spec": {"containers": [{"name": "trainer", "image": "i", "command": ["python", "train.py"]}]}}


class Simulation:
    def __init__(self, uses_training=True, reaches_torchrun=False, **spec):
        self.now = 1_000_000.0
        self.spec = {"replicas": 3, "template": TEMPLATE, **spec}
        self.status = JobStatus()
        self.pods = {}
        self.links = {}
        self.desired = {}
        self.signals = {}  # by node
        self.settings = PolicySettings()
        self.node_count = 8
        self.other_strikes = []
        self.listening_since = 0.0
        self.path_sharers, self.predecessors = [], []
        self.cut_off = set()  # the addresses that no peer can reach
        self.suspect_nodes = frozenset()  # of the newest pod
        self.events = []
        self.template_error = self.create_error = None
        self.uid, self.labels = "job-uid", {}
        self.capacity, self.wants_capacity_scan = None, False
        self.assessment = None
        self.writes = 0
        self.job_deleted = False
        self.requeue_time = None
        self.saved_step = 0
        self._uses_training, self._reaches_torchrun = uses_training, reaches_torchrun
        self._numbers = itertools.count(1)

    @classmethod
    def training(cls, warm_up_seconds=0, **options):
        sim = cls(**options)
        sim.reconcile()
        sim.now += warm_up_seconds
        sim.warm_up()
        sim.step(10)
        return sim

    # The operator.

    def observed(self):
        return self._observed_state(self.pods, self.links, self.signals)

    def _observed_state(self, pods, links, signals):
        job = Job("ns", "job", self.uid, JobSpec.model_validate(self.spec), self.status, labels=self.labels)
        job = replace(job, created_at=1_000_000.0)
        links = {uid: link for uid, link in links.items() if uid in pods}
        classified = {node: self.settings.signals.classify(each) for node, each in signals.items()}
        cluster = ClusterState(classified, self.node_count, self.other_strikes, self.listening_since, self.capacity)
        cluster = replace(cluster, path_sharers=self.path_sharers, predecessors=self.predecessors)
        return ObservedState(
            job,
            list(pods.values()),
            self.now,
            links,
            cluster,
            self.template_error,
            self.settings,
            self.assessment,
            self.create_error,
        )

    def reconcile_once(self, killed_after_status=False):
        observed = self.observed()
        decision = decide(observed)
        changed = decision.status.to_json() != self.status.to_json()
        self.writes += changed
        self.status = JobStatus.model_validate(decision.status.to_json())
        if killed_after_status:
            return True
        self.events += decision.events
        self.requeue_time, self.job_deleted = decision.requeue_time, decision.delete_job
        self.wants_capacity_scan = decision.wants_capacity_scan
        for pod in decision.relabel:
            self._relabel(pod)
        self.spec["suspend"] = self.spec.get("suspend", False) or decision.suspend_job
        for pod in decision.delete:
            self._delete(pod)
        for new in decision.create:
            self._create(new, observed.job.spec.template_hash)
        return (
            self._send(decision.desired_states)
            or changed
            or bool(decision.delete or decision.create or decision.relabel or decision.suspend_job)
        )

    def _relabel(self, pod):
        self.change_pod(pod, node_rank=pod.node_rank)

    def _delete(self, pod):
        self.delete(pod)

    def _create(self, new, spec_hash):
        uid = f"uid{next(self._numbers)}"
        pod = Pod("ns", new.name, uid, self.uid, new.node_rank, new.first_attempt, spec_hash, self.now)
        group = self.status.scheduling.queue_group
        self.pods[uid] = replace(pod, avoided_nodes=new.avoided_nodes, queue_group=group and group.name)
        self.suspect_nodes = new.suspect_nodes
        return self.pods[uid]

    def _send(self, desired_states):
        before = dict(self.links)
        for uid, desired in desired_states.items():
            if self.is_linked(uid):
                self._apply_desired_state(self.pods[uid], desired)
        return before != self.links

    def is_linked(self, uid):
        return uid in self.pods and uid in self.links and self.links[uid].lost_at is None

    def reconcile(self):
        """Reconcile until nothing changes any more."""
        for _ in range(20):
            if not self.reconcile_once():
                return
        raise AssertionError("the policy does not come to rest")

    def wait(self, seconds):
        """Let time pass. The policy runs only when it has requeued the job."""
        end = self.now + seconds
        self.reconcile()
        while self.requeue_time is not None and self.requeue_time <= end:
            self.now = self.requeue_time
            self.reconcile()
        self.now = end

    def restart_operator(self):
        """The new operator reconciles once with no reports, and then the sidecars connect again."""
        links, self.links, self.listening_since = self.links, {}, self.now
        self.reconcile()
        self.links = {uid: link for uid, link in links.items() if link.lost_at is None}
        self.reconcile()

    # The cluster.

    def pod(self, node_rank):
        """Return the oldest pod of that node rank that is not being deleted."""
        return next(pod for pod in self.pods.values() if pod.node_rank == node_rank and not pod.deleting)

    def pending(self):
        return [pod for pod in self.pods.values() if pod.node is None]

    def change_pod(self, pod, **changes):
        self.pods[pod.uid] = replace(self.pods[pod.uid], **changes)

    def warm_up(self, *pods, node=None, **report):
        for pod in pods or self.pending():
            number = next(self._numbers)
            self.change_pod(
                pod, node=node or f"node{number}", ip=f"10.0.0.{number}", started_at=self.now, pending_reason=None
            )
            self.links[pod.uid] = PodLink(
                PodReport(self.status.stages_done + 1, number, self._reaches_torchrun, **report)
            )
        self.reconcile()

    def delete(self, pod, grace=120):
        if self.pods[pod.uid].node is None or self.pods[pod.uid].all_ended:
            self.remove(pod)
        else:
            self.change_pod(pod, kill_time=self.now + grace)

    def remove(self, pod):
        del self.pods[pod.uid]

    def end(self, pod, exit_code, reason="Error", message=""):
        self.change_pod(pod, termination=PodTermination(exit_code, reason, message), all_ended=True)

    def taint(self, pod, key=SPOT):
        self.signals[pod.node] = [NodeSignal(SignalKind.TAINT, key, text="NoSchedule")]

    def silence(self, pod):
        self.links[pod.uid] = PodLink(self.links[pod.uid].report, lost_at=self.now)

    def power_off(self, pod):
        """The operator notices the silence at once, and the probes that it orders fail at once."""
        self.silence(pod)
        self.cut_off.add(pod.ip)

    def kinds(self):
        return [incident.kind for incident in self.status.incidents]

    def reasons(self):
        return [event.reason for event in self.events]

    # The pods.

    def report(self, pod, **changes):
        self.links[pod.uid] = replace(self.links[pod.uid], report=replace(self.links[pod.uid].report, **changes))

    def report_run(self, pod, **changes):
        self.report(pod, run=replace(self.run(pod), **changes))

    def run(self, pod):
        return self.links[pod.uid].report.run if pod.uid in self.links else None

    def running(self):
        return [pod for pod in self.pods.values() if (run := self.run(pod)) and run.alive and not pod.termination]

    def nodes(self):
        return {pod.node_rank: pod.node for pod in self.running()}

    def _apply_desired_state(self, pod, desired):
        self.desired[pod.uid] = desired
        self.report(pod, unreachable=tuple(address for address in desired.probe if address in self.cut_off))
        run, attempt = self.run(pod), desired.attempt
        if run and run.alive and (attempt is None or attempt.number != run.attempt):
            self.report_run(pod, alive=0)
        if attempt is None and self.links[pod.uid].report.store_port == desired.last_store_port:
            self.report(pod, store_port=next(self._numbers))
        if attempt and (run is None or run.attempt < attempt.number):
            report = self.links[pod.uid].report
            earlier = (run and run.last_mark) or report.earlier
            port = next(self._numbers) if report.store_port == attempt.master_port else report.store_port
            started = (
                AttemptReport(attempt.number)
                if attempt.stop
                else AttemptReport(attempt.number, self.now, ranks=1, alive=1)
            )
            self.report(pod, run=started, earlier=earlier, store_port=port)

    def _advance(self, pod, **changes):
        progress = self.run(pod).progress or TrainingProgress(resumed_step=self.saved_step, saves_on_stop=True)
        self.report_run(pod, progress=replace(progress, **changes))

    def step(self, count=1, seconds=1.0, reconcile=True):
        for _ in range(count):
            self.now += seconds
            for pod in self.running() if self._uses_training else ():
                self._advance(pod)
                progress = self.run(pod).progress
                mark = StepMark((progress.latest.step if progress.latest else progress.resumed_step) + 1, self.now)
                self._advance(pod, first=progress.first or mark, latest=mark, step_seconds=seconds)
            if reconcile:
                self.reconcile()

    def step_optimizer(self, count=1, seconds=1.0, **fields):
        """Steps of a script without `Training`."""
        for _ in range(count):
            self.now += seconds
            for pod in self.running():
                before = self.run(pod).heartbeat or Heartbeat()
                times = {"first_step_at": before.first_step_at or self.now, "last_step_at": self.now}
                self.heartbeat(pod, **{"steps": before.steps + 1, "spans_pods": True, **times, **fields})
            self.reconcile()

    def heartbeat(self, pod, **fields):
        usual = {"activity": Activity.STEPPING, "steps": 10, "world_size": len(self.running()), "joined_ranks": 1}
        self.report_run(pod, heartbeat=Heartbeat(**usual | fields))

    def stall(self, seconds, culprit=None, states=(), **fields):
        """Nothing finishes for that long, or until the attempt ends. The others wait in collective 8 for `culprit`,
        which is idle in 7. `states` changes that, by rank: a callable value is given the seconds so far.
        """
        attempt, start = self.status.attempt, self.now
        while self.now < start + seconds and self.status.attempt == attempt and self.status.live:
            due = self.requeue_time
            self.now += 1
            quiet = self.now - start
            for pod in [pod for pod in self.running() if self.is_linked(pod.uid)]:
                waiting = culprit is not None and pod.node_rank != culprit
                state = {
                    "idle_seconds": quiet,
                    "waiting": waiting,
                    "sequences": (CollectiveCounts("0", 7 + waiting, 7 + waiting, 7),),
                    "stack": f'  File "train.py", line {pod.node_rank}, in <module>',
                    **dict(states).get(pod.node_rank, {}),
                }
                state = {name: value(quiet) if callable(value) else value for name, value in state.items()}
                self.heartbeat(pod, quiet_seconds=quiet, ranks=(RankState(pod.node_rank, **state),), **fields)
            if quiet == 1 or (
                due is not None and due <= self.now
            ):  # as in the operator, heartbeats trigger no reconcile
                self.reconcile()
        return self.now - start

    def deadlock(self, seconds, culprit):
        return self.stall(seconds, culprit, states={culprit: {"blocked_seconds": float}})

    def can_save(self, saves_on_stop=True):
        for pod in self.running():
            self._advance(pod, saves_on_stop=saves_on_stop)

    def take_snapshots(self):
        for pod in self.running():
            self._advance(pod, snapshot_steps=1)
            self.report(pod, snapshot=HeldSnapshot.UNWRITTEN)

    def save(self, seconds=0.5):
        for pod in self.running():
            self.saved_step = self.run(pod).progress.latest.step
            self._advance(pod, saved_step=self.saved_step, save_seconds=seconds)

    def save_and_stop(self):
        self.save()
        for pod in self.running():
            self._advance(pod, stopped_step=self.saved_step)
            self.report_run(pod, alive=0, stopping=True)

    def exit(self, pod, code=0, log_tail=""):
        failures = (RankFailure(pod.node_rank, code, self.now, log_tail),) if code else ()
        self.report_run(pod, alive=0, failures=failures)
        self.now += 0.01

    def crash(self, node_rank=1, code=137):
        self.exit(self.pod(node_rank), code)
        self.reconcile()

    def finish(self):
        for pod in self.running():
            self.exit(pod)
        self.reconcile()

    def told_to_stop(self):
        return [self.desired[pod.uid].attempt.stop for pod in self.running()]
