import asyncio
import re
import time
from collections import Counter

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rtj.api.model import format_time
from rtj.api.status import MAX_INCIDENTS, Action, Incident, IncidentKind, JobStatus, Phase, Strike
from rtj.api.stragglers import Score, Suspect
from rtj.cluster.signals import SignalTable
from rtj.control import job_metrics
from rtj.control.cache import Cache
from rtj.control.job_metrics import IncidentCounters, Measure
from rtj.control.metrics import Metrics
from rtj.control.work_queue import WorkQueue
from tests import prometheus
from tests.unit.control.bodies import job
from tests.unit.policy.simulation import Simulation

JOB = {"namespace": "a", "job_name": "gpt"}


class Operator:
    def __init__(self):
        self.queue, self.marked = WorkQueue(), set()
        self.cache = Cache(SignalTable(), self.marked.add)
        self.metrics = Metrics(self.cache, self.queue, lambda pods: {})

    def put(self, status=None, name="gpt", namespace="a", **metadata):
        body = job(name, namespace) | {"status": (status or JobStatus()).to_json()}
        body["metadata"] |= metadata
        self.cache.jobs.put(body)
        return self.reconcile_all()

    def reconcile_all(self):
        async def run():
            while self.marked:
                await self.metrics.instrument(lambda key: asyncio.sleep(0))(self.marked.pop())

        asyncio.run(run())
        return self

    def text(self):
        return asyncio.run(self.metrics.render()).decode()

    def samples(self):
        return [sample for family in text_string_to_metric_families(self.text()) for sample in family.samples]

    def values(self, name, **labels):
        return [each.value for each in self.samples() if each.name == name and labels.items() <= each.labels.items()]

    def job_names(self):
        return {each.labels["job_name"] for each in self.samples() if "job_name" in each.labels}


def crash_and_recover(sim):
    sim.crash()
    sim.step(2)
    return sim.status


def finished(phase, seconds_ago=0):
    return JobStatus(phase=phase, completion_time=time.time() - seconds_ago)


def incident(number, kind=IncidentKind.CRASH, action=Action.RESTART, **more):
    return Incident(time=number, kind=kind, message="", action=action, **more)


@pytest.fixture(scope="module")
def busy():
    """An operator whose job has every series."""
    sim = Simulation.training()
    sim.save()
    sim.step(3)
    status = crash_and_recover(sim)
    status.total_steps = 100
    status.stragglers.scores = [
        Score(rank=1, node="n", section="gpu", relative=0.5, individual=0.9),
        Score(rank=2, node="m", section="data", individual=0.6),
    ]
    status.stragglers.suspects = [Suspect(rank=1, node="n", section="gpu")]
    status.conditions.append(status.conditions[-1].model_copy(update={"type": "Waiting", "reason": "ClusterBusy"}))
    return Operator().put(status), status


def test_a_jobs_series_say_what_its_status_does(busy):
    operator, status = busy
    expected = {
        "replicas": 3,
        "wanted_replicas": 1,
        "spares": 0,
        "attempts_total": 2,
        "goodput_ratio": status.goodput,
        "step": status.step,
        "checkpoint_step": 10,
        "final_step": 100,
        "steps_lost_total": 3,
        "stragglers": 1,
        "relative_score": 0.5,
        "individual_score": 0.6,
    }

    assert {name: operator.values(f"rtj_job_{name}", **JOB)[0] for name in expected} == expected
    assert operator.values("rtj_job_phase") == operator.values("rtj_job_phase", phase="Running") == [1]
    assert operator.values("rtj_job_waiting", reason="ClusterBusy") == [1]
    assert operator.values("rtj_job_time_seconds", use="redone") == [3]
    assert sorted(operator.values("rtj_job_incidents_total")) == [0] * (len(IncidentKind) - 1) + [1]
    assert operator.values("rtj_job_downtime_seconds_total", kind="Crash") == [status.incidents[0].downtime_seconds]


def test_promtool_accepts_the_scrape_and_no_label_is_unbounded_or_the_scrapes_own(busy):
    prometheus.promtool("check", "metrics", stdin=busy[0].text())

    labels = {label for each in busy[0].samples() for label in each.labels}
    assert labels == {"namespace", "job_name", "phase", "reason", "use", "kind", "le"}


def test_the_chart_asks_only_for_metrics_that_exist_and_the_manual_has_them_all(busy):
    declared = set(re.findall(r"^# TYPE (rtj_\w+)", busy[0].text(), re.MULTILINE))
    chart = "".join(path.read_text() for path in prometheus.MONITORING.iterdir())
    manual = (prometheus.MONITORING.parents[2] / "docs/monitoring.md").read_text()
    alerts = {rule["alert"] for rule in yaml.safe_load(prometheus.ALERTS.read_text())["groups"][0]["rules"]}

    assert {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"rtj_\w+", chart)} <= declared
    assert set(re.findall(r"`(rtj_\w+)", manual)) == declared
    assert set(re.findall(r"`(RTJ\w+)`", manual)) == alerts


def test_a_job_that_is_down_has_no_pods_training_and_no_scores(busy):
    sim = Simulation.training()
    sim.remove(sim.pod(1))
    sim.reconcile()
    sim.status.stragglers = busy[1].stragglers

    operator = Operator().put(sim.status)

    assert operator.values("rtj_job_phase", phase="Restarting") == [1]
    assert operator.values("rtj_job_replicas") == operator.values("rtj_job_stragglers") == [0]
    assert operator.values("rtj_job_relative_score") == []


def test_series_go_with_their_job_and_one_made_again_under_its_name_has_the_only_ones():
    operator = Operator().put(JobStatus(attempt=5)).put(JobStatus(attempt=1), uid="again")
    assert operator.values("rtj_job_attempts_total") == [1]

    for uid in ("gpt", "again"):
        operator.cache.jobs.remove(uid)

    assert operator.job_names() == set()


def test_finished_jobs_go_after_an_hour_and_a_sweep_of_successes_hides_no_failure():
    operator = Operator().put(finished(Phase.FAILED, 3700), "old").put(finished(Phase.FAILED, 3000), "failed").put()
    for index in range(job_metrics.MAX_FINISHED + 5):
        operator.put(finished(Phase.SUCCEEDED, index), f"sweep-{index}")

    assert operator.job_names() == {
        "gpt",
        "failed",
        *(f"sweep-{index}" for index in range(job_metrics.MAX_FINISHED - 1)),
    }
    assert operator.values("rtj_jobs", phase="Succeeded") == [job_metrics.MAX_FINISHED + 5]


def test_a_quarantined_node_counts_once_in_its_namespace_until_it_is_released_or_its_time_is_up():
    now = round(time.time())

    def struck(**ends):
        strikes = [Strike(node=node, time=now, reason="", quarantined_until=end) for node, end in ends.items()]
        return JobStatus(strikes=strikes)

    released = {"rtj.dev/released-nodes": f'{{"freed": "{format_time(now)}"}}'}
    operator = Operator().put(struck(both=now + 999, over=now - 1, suspect=None)).put(name="other", namespace="b")
    operator.put(struck(both=now + 999, freed=now + 999), "second", annotations=released)

    assert [operator.values("rtj_quarantined_nodes", namespace=each) for each in "ab"] == [[1], [0]]


def test_reconciles_their_failures_and_the_queue_are_counted():
    async def fail(key):
        raise RuntimeError

    operator = Operator().put()
    with pytest.raises(RuntimeError):
        asyncio.run(operator.metrics.instrument(fail)("gpt"))
    for key in ("a", "b", "a"):
        operator.queue.add(key)

    names = ("pass_duration_seconds_count", "pass_failures_total", "queue_depth")
    assert [operator.values(f"rtj_operator_{name}") for name in names] == [[2], [1], [2]]
    assert operator.values("process_resident_memory_bytes")[0] > 0


def test_counters_go_on_past_the_incidents_that_status_keeps_with_no_scrape_in_between():
    operator, incidents = Operator().put(), []
    for number in range(50):
        incidents = [*incidents, incident(number)][-MAX_INCIDENTS:]
        operator.put(JobStatus(incidents=incidents))
        incidents[-1] = incident(number, steps_lost=2, downtime_seconds=0.1)
        operator.put(JobStatus(incidents=incidents))

    assert operator.values("rtj_job_incidents_total", kind="Crash") == [50]
    assert operator.values("rtj_job_downtime_seconds_total", kind="Crash") == [5]
    assert operator.values("rtj_job_steps_lost_total") == [100]


@pytest.mark.parametrize(("earlier", "after_restart"), [(4, 4), (30, 0)])
def test_a_new_operator_goes_on_from_the_same_count_or_from_zero(earlier, after_restart):
    incidents = [incident(number) for number in range(earlier + 1)]

    operator = Operator().put(JobStatus(incidents=incidents[:-1][-MAX_INCIDENTS:]))
    assert operator.values("rtj_job_incidents_total", kind="Crash") == [after_restart]
    operator.put(JobStatus(incidents=incidents[-MAX_INCIDENTS:]))
    assert operator.values("rtj_job_incidents_total", kind="Crash") == [after_restart + 1]


def test_a_stop_counts_once_it_is_over_since_it_may_turn_out_to_be_a_crash():
    sim = Simulation.training()
    counters = IncidentCounters(sim.status)

    sim.delete(sim.pod(1))
    sim.wait(10)
    counters.update(sim.status)
    assert (sim.kinds(), counters.totals) == (["Preemption"], Counter())

    sim.save_and_stop()
    sim.reconcile()
    counters.update(sim.status)
    assert counters.totals[Measure.INCIDENTS, IncidentKind.PREEMPTION] == 1


def test_a_straggler_that_is_reported_and_then_replaced_is_one_incident_as_in_status():
    counters = IncidentCounters(JobStatus(incidents=[incident(1, IncidentKind.STRAGGLER, Action.REPORT)]))

    counters.update(JobStatus(incidents=[incident(2, IncidentKind.STRAGGLER, Action.REPLACE)]))

    assert counters.totals == {(Measure.INCIDENTS, IncidentKind.STRAGGLER): 1}
