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
from tests.unit.policy.lagging import LaggingWorld
from tests.unit.policy.world import VICTIM
from trainer_sidecar.protocol.heartbeat import RankState
from trainer_sidecar.protocol.pod import Health, HealthVerdict


def on_running(act):
    return lambda world, pod: act(world, pod) if pod in world.running() else None


def on_linked(act):
    return lambda world, pod: act(world, pod) if world.is_linked(pod.uid) else None


def signal(*fields):
    return lambda world, pod: pod.node and world.signals.update({pod.node: [NodeSignal(*fields)]})


def reconnect(world, pod):
    if pod.uid in world.links:
        world.links[pod.uid] = PodLink(world.links[pod.uid].report)
        world.cut_off.discard(pod.ip)


def freeze(world, pod):
    world.heartbeat(pod, quiet_seconds=99, ranks=(RankState(pod.node_rank, stopped_seconds=99),))


# Each of these may cost the job one restart.
OWN_FAULTS = {
    "crash": on_running(lambda world, pod: world.exit(pod, 1)),
    "victim": on_running(lambda world, pod: world.exit(pod, 1, VICTIM)),
    "hang": on_running(freeze),
    "container killed": lambda world, pod: pod.node and world.end(pod, 137),
}
OTHER_HAPPENINGS = {
    "signal": on_running(lambda world, pod: world.report_run(pod, stopping=True, signalled_rank=pod.node_rank)),
    "ECC error": on_running(lambda world, pod: world.exit(pod, 1, "CUDA error: uncorrectable ECC error")),
    "preflight fails": on_linked(lambda world, pod: world.report(pod, health=Health(HealthVerdict.UNHEALTHY))),
    "evicted": lambda world, pod: pod.deleting or world.delete(pod, 30),
    "vanished": lambda world, pod: world.remove(pod),
    "rejected": lambda world, pod: pod.node is None and world.end(pod, None, "OutOfcpu"),
    "power off": on_linked(lambda world, pod: world.power_off(pod)),
    "link cut": on_linked(lambda world, pod: world.silence(pod)),
    "reconnected": reconnect,
    "tainted": lambda world, pod: pod.node and world.taint(pod),
    "sick": signal(SignalKind.CONDITION, "KernelDeadlock", "True"),
    "not ready": signal(SignalKind.CONDITION, "Ready", "Unknown"),
    "cordoned": signal(SignalKind.TAINT, "node.kubernetes.io/unschedulable"),
    "cleared": lambda world, pod: world.signals.clear(),
    "suspended": lambda world, pod: world.spec.update(suspend=True),
    "resumed": lambda world, pod: world.spec.update(suspend=False),
    "scaled": lambda world, pod: world.spec.update(replicas=2 + pod.node_rank % 3),
    "no room": lambda world, pod: (
        pod.node or world.change_pod(pod, pending_reason=PendingReason(PendingStage.SCHEDULER))
    ),
    "surveyed": lambda world, pod: setattr(world, "survey", ClusterCapacity(world.now)),
}
HAPPENINGS = OWN_FAULTS | OTHER_HAPPENINGS
INDEX = st.integers(0, 9)
SHAPES = [{}, {}, {"spares": 1}, {"elasticPolicy": {"minReplicas": 2}}, {"elasticPolicy": {}, "spares": 2}]


class CheckedWorld(LaggingWorld):
    """Checks each reconcile, also those inside `reconcile` and `wait`."""

    def __init__(self, **options):
        super().__init__(**options)
        self.charged_attempts = []
        self.attempts = {}  # the store and the size that the desired states gave for each
        self.starters = {}  # the pod that ran each (attempt, node rank)

    def run_pass(self, killed_after_status=False):
        before = self.status
        with mock.patch.object(attempt, "_transition", wraps=attempt._transition) as transition:
            changed = super().run_pass(killed_after_status)
        after = self.status

        # The attempt's state changes only by listed transitions: replaying their triggers leads to the stored state.
        state = attempt.state_of(before)
        for call in transition.call_args_list:
            state = attempt.TRANSITIONS[state][call.args[1]]
        assert state is attempt.state_of(after)
        starts = [call.args[1] for call in transition.call_args_list].count(attempt.Trigger.PODS_READY)
        assert starts == (after.live is not None and after.attempt > before.attempt)

        assert after.attempt >= before.attempt
        ordered = [orders for orders in (self.sent.pop() if self.sent else {}).values() if orders.attempt]
        assert {orders.attempt.number for orders in ordered} <= ({after.attempt} if after.live else set())
        assert len({orders.node_rank for orders in ordered}) == len(ordered)
        for orders in ordered:
            group = orders.attempt.master_addr, orders.attempt.master_port, orders.nodes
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

    def _obey(self, pod, orders):
        super()._obey(pod, orders)
        if pod in self.running():
            assert self.starters.setdefault((self.run(pod).attempt, pod.node_rank), pod.uid) == pod.uid

    def _create(self, new, spec_hash):
        assert not self.status.is_over
        super()._create(new, spec_hash)


@seed(3)
class Operator(RuleBasedStateMachine):
    world = None

    @initialize(limit=st.sampled_from([1, 1000, 1000]), uses_training=st.booleans(), shape=st.sampled_from(SHAPES))
    def start(self, limit, uses_training, shape):
        self.world = CheckedWorld.training(runPolicy={"backoffLimit": limit}, uses_training=uses_training, **shape)
        self.world.prompt = False
        self.own_faults, self.finishing = 0, False

    @rule(name=st.sampled_from(list(HAPPENINGS)), index=INDEX, noticed=st.booleans())
    def happen(self, name, index, noticed):
        if pods := list(self.world.pods.values()):
            HAPPENINGS[name](self.world, pods[index % len(pods)])
            self.own_faults += name in OWN_FAULTS
        if noticed:
            self.world.deliver_all()
            self.world.run_pass()

    @rule(
        channel=st.sampled_from(["watch", "reports", "desired states"]),
        index=INDEX,
        fate=st.sampled_from(["delivered", "repeated", "lost"]),
    )
    def deliver_one(self, channel, index, fate):
        self.world.deliver(channel, index, fate)
        self.world.run_pass()

    @rule(seconds=st.sampled_from([0, 7, 40]), warm=st.booleans())
    def catch_up(self, seconds, warm):
        world = self.world
        world.prompt = True
        if warm:
            self._warm_up()
        world.wait(seconds)
        assert len({world.run(pod).attempt for pod in world.running() if world.is_linked(pod.uid)}) <= 1
        world.prompt = False

    @rule(seconds=st.sampled_from([1, 7, 130]))
    def decide_on_old_news(self, seconds):
        self.world.now += seconds
        self.world.run_pass()

    @rule(in_mid_pass=st.booleans())
    def restart_operator(self, in_mid_pass):
        if in_mid_pass:
            self.world.deliver_all()
            self.world.run_pass(killed_after_status=True)
        self.world.restart_operator()
        self.world.run_pass()

    @rule(ending=st.sampled_from(["stop"] * 5 + ["finish"]))
    def ranks_end(self, ending):
        world = self.world
        self.finishing |= ending == "finish"
        for pod in world.running():
            if ending == "finish":
                world.exit(pod)
            elif world.orders[pod.uid].attempt.stop:
                world.report_run(pod, alive=0, stopping=True)

    @invariant()
    def only_the_jobs_own_faults_are_charged(self):
        assert self.world.status.restarts_counted <= self.own_faults

    @invariant()
    def success_is_not_invented(self):
        assert self.world.status.phase != "Succeeded" or self.finishing

    def _warm_up(self):
        if pending := [pod for pod in self.world.pods.values() if pod.node is None and not pod.termination]:
            self.world.warm_up(*pending)

    def calm_down(self):
        self.ranks_end("stop")

    def teardown(self):
        """Faults stop, but a node that lost power stays off."""
        if (world := self.world) is None:
            return
        world.prompt = True
        world.signals, world.assessment, world.survey = {}, None, None
        pods = 3 + world.spec.get("spares", 0)
        for pod in world.pods.values():
            if pod.ip in world.cut_off:
                world.signals[pod.node] = [NodeSignal(SignalKind.CONDITION, "Ready", "Unknown")]
            else:
                reconnect(world, pod)
        for _ in range(8):
            world.spec.update(suspend=False, replicas=3)
            if self.finishing:
                self.ranks_end("finish")
            world.wait(130)
            self._warm_up()
            alive = [pod for pod in world.running() if pod.ip not in world.cut_off]
            staying = [pod for pod in world.pods.values() if not pod.deleting]
            world.step()
            self.calm_down()
            if world.status.is_over or (world.status.phase, len(alive), len(staying)) == ("Running", 3, pods):
                break
        else:
            raise AssertionError(f"the job does not train again: {world.status}")
        self.success_is_not_invented()
        if world.status.phase == "Failed":
            assert self.own_faults > world.spec["runPolicy"]["backoffLimit"]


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
        world = self.world
        world.spec["stragglers"] = {"action": action}
        world.prompt = True
        self._assess(reason, index)
        if moves:
            self._warm_up()
            self.ranks_end("stop")
        world.prompt = False

    def calm_down(self):
        self._assess(None, 0)
        self.ranks_end("stop")

    def _assess(self, reason, index):
        world = self.world
        world.step(settle=False)
        ranks = {world.orders[pod.uid].node_rank: pod for pod in world.running()}
        if not ranks:
            return
        for pod in ranks.values() if world._uses_training else ():
            world._advance(pod, saves_on_stop=True, save_seconds=0.5)
        rank = list(ranks)[index % len(ranks)]
        slow = (SlowRank(rank, ranks[rank].node, "forward", reason, 0.5, 0.5, 1.0),) if reason else ()
        verdict = Slowness(suspects=slow) if reason and reason.suspects_node else Slowness(workload=slow)
        compute = {each: 2.0 if each == rank and slow else 1.0 for each in ranks}
        number = world.run(ranks[rank]).attempt
        world.assessment = Assessment(number, 9, 9, max(compute.values()), verdict, compute, {n: n for n in ranks})
        world.settle()


_DEPTH = int(os.environ.get("RTJ_TEST_DEPTH", "1"))
_SETTINGS = settings(stateful_step_count=40, database=None, suppress_health_check=list(HealthCheck))
TestOperator, TestOperatorWithStragglers = Operator.TestCase, OperatorWithStragglers.TestCase
TestOperator.settings = settings(_SETTINGS, max_examples=150 * _DEPTH)
TestOperatorWithStragglers.settings = settings(_SETTINGS, max_examples=100 * _DEPTH)
