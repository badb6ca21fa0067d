"""Invariants that hold under any order of faults, operator restarts, and late, repeated or lost messages."""

import os
from unittest import mock

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from rtj.cluster.nodes import ClusterCapacity
from rtj.cluster.pods import PendingReason, PendingStage
from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.policy import attempt
from rtj.policy.assessment import Assessment, SlowRank, SlowReason
from rtj.policy.assessment import StragglerVerdict as Slowness
from rtj.policy.observed_state import PodLink
from tests.unit.policy.lagging import LaggingSimulation
from tests.unit.policy.simulation import VICTIM
from trainer_sidecar.protocol.heartbeat import RankState
from trainer_sidecar.protocol.pod import Health, HealthVerdict


def on_running(act):
    return lambda sim, pod: act(sim, pod) if pod in sim.running() else None


def on_linked(act):
    return lambda sim, pod: act(sim, pod) if sim.is_linked(pod.uid) else None


def signal(*fields):
    return lambda sim, pod: pod.node and sim.signals.update({pod.node: [NodeSignal(*fields)]})


def reconnect(sim, pod):
    if pod.uid in sim.links:
        sim.links[pod.uid] = PodLink(sim.links[pod.uid].report)
        sim.cut_off.discard(pod.ip)


def freeze(sim, pod):
    sim.heartbeat(pod, quiet_seconds=99, ranks=(RankState(pod.node_rank, stopped_seconds=99),))


# Each of these may cost the job one restart.
OWN_FAULTS = {
    "crash": on_running(lambda sim, pod: sim.exit(pod, 1)),
    "victim": on_running(lambda sim, pod: sim.exit(pod, 1, VICTIM)),
    "hang": on_running(freeze),
    "container killed": lambda sim, pod: pod.node and sim.end(pod, 137),
}
OTHER_EVENTS = {
    "signal": on_running(lambda sim, pod: sim.report_run(pod, stopping=True, signalled_rank=pod.node_rank)),
    "ECC error": on_running(lambda sim, pod: sim.exit(pod, 1, "CUDA error: uncorrectable ECC error")),
    "preflight fails": on_linked(lambda sim, pod: sim.report(pod, health=Health(HealthVerdict.UNHEALTHY))),
    "evicted": lambda sim, pod: pod.deleting or sim.delete(pod, 30),
    "vanished": lambda sim, pod: sim.remove(pod),
    "rejected": lambda sim, pod: pod.node is None and sim.end(pod, None, "OutOfcpu"),
    "power off": on_linked(lambda sim, pod: sim.power_off(pod)),
    "link cut": on_linked(lambda sim, pod: sim.silence(pod)),
    "reconnected": reconnect,
    "tainted": lambda sim, pod: pod.node and sim.taint(pod),
    "sick": signal(SignalKind.CONDITION, "KernelDeadlock", "True"),
    "not ready": signal(SignalKind.CONDITION, "Ready", "Unknown"),
    "cordoned": signal(SignalKind.TAINT, "node.kubernetes.io/unschedulable"),
    "cleared": lambda sim, pod: sim.signals.clear(),
    "suspended": lambda sim, pod: sim.spec.update(suspend=True),
    "resumed": lambda sim, pod: sim.spec.update(suspend=False),
    "scaled": lambda sim, pod: sim.spec.update(replicas=2 + pod.node_rank % 3),
    "no room": lambda sim, pod: pod.node or sim.change_pod(pod, pending_reason=PendingReason(PendingStage.SCHEDULER)),
    "capacity scanned": lambda sim, pod: setattr(sim, "capacity", ClusterCapacity(sim.now)),
}
EVENTS = OWN_FAULTS | OTHER_EVENTS
INDEX = st.integers(0, 9)
SHAPES = [{}, {}, {"spares": 1}, {"elasticPolicy": {"minReplicas": 2}}, {"elasticPolicy": {}, "spares": 2}]


class CheckedSimulation(LaggingSimulation):
    """Checks each reconcile, also those inside `reconcile` and `wait`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.charged_attempts = []
        self.attempts = {}  # the store and the size that the desired states gave for each
        self.starters = {}  # the pod that ran each (attempt, node rank)

    def reconcile_once(self, killed_after_status=False):
        before = self.status
        with mock.patch.object(attempt, "_transition", wraps=attempt._transition) as transition:
            changed = super().reconcile_once(killed_after_status)
        after = self.status

        # The attempt's state changes only by listed transitions: replaying their triggers leads to the stored state.
        state = attempt.state_of(before)
        for call in transition.call_args_list:
            state = attempt.TRANSITIONS[state][call.args[1]]
        assert state is attempt.state_of(after)
        starts = [call.args[1] for call in transition.call_args_list].count(attempt.Trigger.PODS_READY)
        assert starts == (after.live is not None and after.attempt > before.attempt)

        assert after.attempt >= before.attempt
        ordered = [desired for desired in (self.sent.pop() if self.sent else {}).values() if desired.attempt]
        assert {desired.attempt.number for desired in ordered} <= ({after.attempt} if after.live else set())
        assert len({desired.node_rank for desired in ordered}) == len(ordered)
        for desired in ordered:
            group = desired.attempt.master_addr, desired.attempt.master_port, desired.nodes
            assert self.attempts.setdefault(after.attempt, group) == group

        if after.live and after.attempt > before.attempt:
            assert after.live.size in self.observed().job.spec.sizes or before.finished

        assert after.restarts_counted <= before.restarts_counted + 1
        if after.restarts_counted > before.restarts_counted:
            assert after.incidents != before.incidents and after.incidents[-1].counted
            self.charged_attempts.append(after.recovery.attempt if after.recovery else after.attempt)
            assert len(set(self.charged_attempts)) == len(self.charged_attempts)

        if before.is_over:
            assert after.model_dump(exclude={"current"}) == before.model_dump(exclude={"current"})
        return changed

    def _apply_desired_state(self, pod, desired):
        super()._apply_desired_state(pod, desired)
        if pod in self.running():
            assert self.starters.setdefault((self.run(pod).attempt, pod.node_rank), pod.uid) == pod.uid

    def _create(self, new, spec_hash):
        assert not self.status.is_over
        super()._create(new, spec_hash)


@seed(3)
class Operator(RuleBasedStateMachine):
    sim = None

    @initialize(limit=st.sampled_from([1, 1000, 1000]), uses_training=st.booleans(), shape=st.sampled_from(SHAPES))
    def start(self, limit, uses_training, shape):
        self.sim = CheckedSimulation.training(runPolicy={"backoffLimit": limit}, uses_training=uses_training, **shape)
        self.sim.prompt = False
        self.own_faults, self.finishing = 0, False

    @rule(name=st.sampled_from(list(EVENTS)), index=INDEX, noticed=st.booleans())
    def happen(self, name, index, noticed):
        if pods := list(self.sim.pods.values()):
            EVENTS[name](self.sim, pods[index % len(pods)])
            self.own_faults += name in OWN_FAULTS
        if noticed:
            self.sim.deliver_all()
            self.sim.reconcile_once()

    @rule(
        channel=st.sampled_from(["watch", "reports", "desired states"]),
        index=INDEX,
        fate=st.sampled_from(["delivered", "repeated", "lost"]),
    )
    def deliver_one(self, channel, index, fate):
        self.sim.deliver(channel, index, fate)
        self.sim.reconcile_once()

    @rule(seconds=st.sampled_from([0, 7, 40]), warm=st.booleans())
    def catch_up(self, seconds, warm):
        sim = self.sim
        sim.prompt = True
        if warm:
            self._warm_up()
        sim.wait(seconds)
        assert len({sim.run(pod).attempt for pod in sim.running() if sim.is_linked(pod.uid)}) <= 1
        sim.prompt = False

    @rule(seconds=st.sampled_from([1, 7, 130]))
    def decide_on_old_news(self, seconds):
        self.sim.now += seconds
        self.sim.reconcile_once()

    @rule(in_mid_pass=st.booleans())
    def restart_operator(self, in_mid_pass):
        if in_mid_pass:
            self.sim.deliver_all()
            self.sim.reconcile_once(killed_after_status=True)
        self.sim.restart_operator()
        self.sim.reconcile_once()

    @rule(ending=st.sampled_from(["stop"] * 5 + ["finish"]))
    def ranks_end(self, ending):
        sim = self.sim
        self.finishing |= ending == "finish"
        for pod in sim.running():
            if ending == "finish":
                sim.exit(pod)
            elif sim.desired[pod.uid].attempt.stop:
                sim.report_run(pod, alive=0, stopping=True)

    @invariant()
    def only_the_jobs_own_faults_are_charged(self):
        assert self.sim.status.restarts_counted <= self.own_faults

    @invariant()
    def success_is_not_invented(self):
        assert self.sim.status.phase != "Succeeded" or self.finishing

    def _warm_up(self):
        if pending := [pod for pod in self.sim.pods.values() if pod.node is None and not pod.termination]:
            self.sim.warm_up(*pending)

    def calm_down(self):
        self.ranks_end("stop")

    def teardown(self):
        """Faults stop, but a node that lost power stays off."""
        if (sim := self.sim) is None:
            return
        sim.prompt = True
        sim.signals, sim.assessment, sim.capacity = {}, None, None
        pods = 3 + sim.spec.get("spares", 0)
        for pod in sim.pods.values():
            if pod.ip in sim.cut_off:
                sim.signals[pod.node] = [NodeSignal(SignalKind.CONDITION, "Ready", "Unknown")]
            else:
                reconnect(sim, pod)
        for _ in range(8):
            sim.spec.update(suspend=False, replicas=3)
            if self.finishing:
                self.ranks_end("finish")
            sim.wait(130)
            self._warm_up()
            alive = [pod for pod in sim.running() if pod.ip not in sim.cut_off]
            staying = [pod for pod in sim.pods.values() if not pod.deleting]
            sim.step()
            self.calm_down()
            if sim.status.is_over or (sim.status.phase, len(alive), len(staying)) == ("Running", 3, pods):
                break
        else:
            raise AssertionError(f"the job does not train again: {sim.status}")
        self.success_is_not_invented()
        if sim.status.phase == "Failed":
            assert self.own_faults > sim.spec["runPolicy"]["backoffLimit"]


@seed(3)
class OperatorWithStragglers(Operator):
    @rule(
        reason=st.sampled_from(
            [None, SlowReason.GOT_SLOWER, SlowReason.STANDS_OUT, SlowReason.STAGE_OR_NODE, SlowReason.FOLLOWS_RANK]
        ),
        action=st.sampled_from(["Replace", "Replace", "Restart", "Stop"]),
        index=INDEX,
        moves=st.booleans(),
    )
    def assess(self, reason, action, index, moves):
        sim = self.sim
        sim.spec["stragglers"] = {"action": action}
        sim.prompt = True
        self._assess(reason, index)
        if moves:
            self._warm_up()
            self.ranks_end("stop")
        sim.prompt = False

    def calm_down(self):
        self._assess(None, 0)
        self.ranks_end("stop")

    def _assess(self, reason, index):
        sim = self.sim
        sim.step(reconcile=False)
        ranks = {sim.desired[pod.uid].node_rank: pod for pod in sim.running()}
        if not ranks:
            return
        for pod in ranks.values() if sim._uses_training else ():
            sim._advance(pod, saves_on_stop=True, save_seconds=0.5)
        rank = list(ranks)[index % len(ranks)]
        slow = (SlowRank(rank, ranks[rank].node, "forward", reason, 0.5, 0.5, 1.0),) if reason else ()
        verdict = Slowness(suspects=slow) if reason and reason.suspects_node else Slowness(workload=slow)
        compute = {each: 2.0 if each == rank and slow else 1.0 for each in ranks}
        number = sim.run(ranks[rank]).attempt
        sim.assessment = Assessment(number, 9, 9, max(compute.values()), verdict, compute, {n: n for n in ranks})
        sim.reconcile()


_DEPTH = int(os.environ.get("RTJ_TEST_DEPTH", "1"))
_SETTINGS = settings(stateful_step_count=40, database=None, suppress_health_check=list(HealthCheck))
TestOperator, TestOperatorWithStragglers = Operator.TestCase, OperatorWithStragglers.TestCase
TestOperator.settings = settings(_SETTINGS, max_examples=150 * _DEPTH)
TestOperatorWithStragglers.settings = settings(_SETTINGS, max_examples=100 * _DEPTH)
