"""The chart's monitoring with a real Prometheus, and the operator's log."""

import json
import math

import pytest
import yaml

from examples import demo
from tests import prometheus
from tests.e2e import deployment
from tests.e2e.cluster import CommandFailed, stand_in, wait_for
from tests.e2e.deployment import NAMESPACE
from tests.e2e.scraper import Scraper
from tests.jobs.steered import KILL

UPGRADE = ("upgrade", "rtj", "charts/rtj", NAMESPACE, "--reuse-values", "--values=-")
KINDS = ("ServiceMonitor", "PrometheusRule")
DEFINITIONS = [stand_in(kind, "monitoring.coreos.com", "v1") for kind in KINDS]
CRDS = [f"crd/{each['metadata']['name']}" for each in DEFINITIONS]


def everything(enabled, **monitor):
    parts = {part: {"enabled": enabled} for part in ("serviceMonitor", "alerts", "dashboard")}
    parts["serviceMonitor"] |= monitor
    return {"monitoring": parts}


def by_kind_and_name(objects):
    return {(each["kind"], each["metadata"]["name"]): each for each in objects}


def installed_objects(cluster):
    kinds = ",".join((*KINDS, "Service", "Secret", "ConfigMap"))
    found = cluster.kubectl("get", NAMESPACE, kinds, "--selector=app.kubernetes.io/name=rtj", "--output=json")
    objects = by_kind_and_name(json.loads(found)["items"])
    return objects if "data" in objects["Secret", "rtj-metrics"] else None


@pytest.fixture
def monitor(job):
    """Call it to turn monitoring on. It returns a Prometheus, and the dashboard's queries about the job."""
    cluster, folder = job.cluster, job.cluster.shared / f"{job.name}-prometheus"
    scraper = Scraper(cluster, folder)

    def start(discovers):
        folder.mkdir()
        cluster.apply(*DEFINITIONS)
        cluster.kubectl("wait", "--for=condition=Established", *CRDS)
        values = everything(True, interval="1s", prometheusAccount={"namespace": "default", "name": folder.name})
        cluster.helm(*UPGRADE, stdin=json.dumps(values))
        objects = wait_for(lambda: installed_objects(cluster), what="the token")
        scraper.start(objects, discovers)
        dashboard = objects["ConfigMap", "rtj-dashboard"]["data"]["rtj.json"]
        return scraper, prometheus.dashboard_queries(dashboard, "default", job.name)

    yield start
    scraper.stop()
    cluster.helm(*UPGRADE, stdin=json.dumps(everything(False)))
    cluster.kubectl("delete", *CRDS, "--wait=false")


def without_data(scraper, queries):
    answers = dict(zip(queries, scraper.ask(*queries), strict=True))
    return [query for query, series in answers.items() if not series or any(math.isnan(e["value"]) for e in series)]


def story(job):
    """Every line must be JSON, whichever test it is from."""
    lines = map(json.loads, job.cluster.kubectl("logs", NAMESPACE, "service/rtj").splitlines())
    return [(line.get("event"), line["attempt"]) for line in lines if line.get("job") == job.name]


def test_prometheus_follows_a_crash_and_the_log_tells_of_it(job, monitor):
    scores_alone = {"reportInterval": "1s", "relativeThreshold": 0, "individualThreshold": 0}
    job.apply(replicas=2, stragglers=scores_alone)
    scraper, queries = monitor(discovers=False)
    ours = f'namespace="default", job_name="{job.name}"'
    job.wait_for_steps().save()
    scraper.wait_for(f"rtj_job_step{{{ours}}}")

    job.run_in_rank(1, KILL)
    incident = job.wait_for_recovery()

    [downtime] = scraper.wait_for(f"rtj_job_downtime_seconds_total{{{ours}}} > 0")
    assert (downtime["kind"], downtime["value"], downtime["job"]) == ("Crash", incident["downtimeSeconds"], "rtj")
    scraper.wait_for(f"rtj_job_individual_score{{{ours}}} and on () rtj_operator_links >= 2")
    assert without_data(scraper, queries) == []
    told = [each for each in story(job) if each[0] in ("AttemptStarted", "Crash", "Recovered")]
    assert told == [("AttemptStarted", 1), ("Crash", 1), ("AttemptStarted", 2), ("Recovered", 2)]


@pytest.mark.slow
def test_the_dashboard_shows_the_demo_and_its_counters_outlive_the_operator(job, monitor):
    cluster, (scraper, queries) = job.cluster, monitor(discovers=True)
    ours = f'namespace="default", job_name="{job.name}"'
    gpt = yaml.safe_load(demo.JOB.read_text().replace("name: gpt", f"name: {job.name}"))
    gpt["spec"]["checkpoint"]["path"] = f"/shared/{job.name}/saves"
    gpt["spec"]["stragglers"] = {"reportInterval": "2s"}

    def wait_until_counted(kind):
        scraper.wait_for(f"rtj_job_downtime_seconds_total{{{ours}, kind={kind!r}}} > 0")

    cluster.apply(gpt)
    scraper.wait_for(f"rtj_job_checkpoint_step{{{ours}}}")

    cluster.kubectl("exec", job.pod_name(1), "--", "python", "-c", demo.KILL_THE_RANK)
    wait_until_counted("Crash")
    cluster.faults.preempt(job.node(2), demo.NOTICE_SECONDS)
    wait_until_counted("Preemption")
    cluster.heal()  # unlike the demo's sandbox, this one has no other node for the straggler to move to
    cluster.faults.slow(job.node(1), demo.SLOW_SPEED)
    wait_until_counted("Straggler")
    scraper.wait_for(f"rtj_job_individual_score{{{ours}}}")
    assert without_data(scraper, queries) == []
    assert {"Crash", "Preemption", "Straggler"} <= {event for event, _ in story(job)}

    with deployment.stopped(cluster):
        scraper.wait_for('ALERTS{alertname="RTJOperatorDown", alertstate="pending"}')
    incidents = job.wait_for_phase("Succeeded")["incidents"]
    scraper.wait_for(f'rtj_job_phase{{{ours}, phase="Succeeded"}}')
    counters = [f"rtj_job_{name}_total{{{ours}}}" for name in ("incidents", "downtime_seconds", "steps_lost")]
    *totals, resets, alerts = scraper.ask(
        *(f"sum({each})" for each in counters), " or ".join(f"resets({each}[1h]) > 0" for each in counters), "ALERTS"
    )
    costs = [sum(each.get(key, 0) for each in incidents) for key in ("downtimeSeconds", "stepsLost")]
    assert [each["value"] for [each] in totals] == pytest.approx([len(incidents), *costs])
    assert (resets, [each for each in alerts if each.get("job_name") == job.name]) == ([], [])

    job.delete()
    scraper.wait_for(f"absent({{{ours}}}) and on () up == 1")


def test_monitoring_is_off_by_default_and_its_values_add_objects(cluster):
    def render(values):
        text = cluster.helm("template", "rtj", "charts/rtj", "--values=-", stdin=json.dumps(values))
        return by_kind_and_name(filter(None, yaml.load_all(text, yaml.CSafeLoader)))

    by_default = render({})
    values = everything(True)
    values["monitoring"]["alerts"] |= {"disabled": ["RTJJobFailed"], "labels": {"release": "theirs"}}
    added = {key: each for key, each in render(values).items() if key not in by_default}
    rules = yaml.safe_load(prometheus.ALERTS.read_text())["groups"][0]["rules"]
    assert added["PrometheusRule", "rtj"]["spec"]["groups"][0]["rules"] == rules[1:]
    assert added["PrometheusRule", "rtj"]["metadata"]["labels"]["release"] == "theirs"
    assert added["ConfigMap", "rtj-dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert ("ServiceMonitor", "rtj") in added
    with pytest.raises(CommandFailed, match="disabled"):
        render({"monitoring": {"alerts": {"disabled": ["RTJJobFaild"]}}})
