"""The chart's alerts and dashboard, as promtool reads them."""

import json

import pytest
import yaml

from tests import prometheus

RULES = {rule["alert"]: rule for rule in yaml.safe_load(prometheus.ALERTS.read_text())["groups"][0]["rules"]}
JOB = {"namespace": "a", "job_name": "gpt"}
OWNER = {"namespace": "a", "owner_kind": "Job", "owner": "gpt"}


def series(name, values="1x99", of=JOB, **labels):
    """One value a minute, with the labels of a scrape."""
    labels = {**of, **labels, "job": "rtj", "instance": "operator"}
    return {"series": f"rtj_{name}{{{','.join(f'{k}={v!r}' for k, v in labels.items())}}}", "values": values}


def phase(name, values="1x99"):
    return series("job_phase", values, phase=name)


def incidents(kind, values):
    return series("job_incidents_total", values, kind=kind)


# By alert: the minute at which it is evaluated, its labels, series that fire it, and several sets that don't.
CASES = {
    "RTJJobFailed": (1, JOB, [phase("Failed")], [[phase("Succeeded")]]),
    "RTJJobNotRecovering": (
        16,
        JOB,
        [phase("Restarting")],
        [[phase("Restarting", "1x9 stale 1x9")], [phase("Pending")]],
    ),
    "RTJJobStalled": (
        40,
        JOB,
        [phase("Running"), series("job_step", "0+1x5 5x99"), series("job_final_step", "9x99")],
        [
            [phase("Running"), series("job_step", "0x19 1x19 2x19")],
            [phase("Suspended"), series("job_step")],
            [phase("Running"), series("job_step", "9x99"), series("job_final_step", "9x99")],
        ],
    ),
    "RTJJobKeepsRestarting": (
        60,
        JOB,
        [incidents("Crash", "0x20 1 2 3 0 1x40"), incidents("Hang", "0x30 2x40")],
        [[incidents("Crash", "0x20 5x50")], [incidents("Crash", "50x99")], [incidents("Rescale", "0+1x99")]],
    ),
    "RTJJobCannotStart": (
        16,
        JOB,
        [phase("Pending"), series("job_waiting", reason="ImagePullFailed")],
        [
            [phase("Pending"), series("job_waiting", reason="NotAdmitted")],
            [phase("Running"), series("job_waiting", reason="NeverFits")],
        ],
    ),
    "RTJJobSlowed": (31, JOB, [series("job_stragglers")], [[series("job_stragglers", "1x20 0x20")]]),
    "RTJInjectedPodsHung": (6, OWNER, [series("injected_hung", of=OWNER)], [[series("injected_hung", "0x9", OWNER)]]),
    "RTJOperatorDown": (
        8,
        {},
        [series("operator_links", "3 stale", {})],
        [[series("operator_links", "0x9", {})], [series("operator_links", "3x4 stale _ _ 3x9", {})]],
    ),
    "RTJOperatorFailing": (
        17,
        {},
        [series("operator_pass_failures_total", "0+4x99", {})],
        [[series("operator_pass_failures_total", "0 50 90x99", {})]],
    ),
}


@pytest.mark.parametrize("alert", RULES)
def test_each_alert_fires_when_it_should_and_only_then(alert, tmp_path):
    minute, labels, firing, quiet = CASES[alert]
    annotations = dict(RULES[alert]["annotations"])
    for name, value in labels.items():
        annotations["description"] = annotations["description"].replace(f"{{{{ $labels.{name} }}}}", value)
    fired = {"exp_labels": labels | RULES[alert]["labels"], "exp_annotations": annotations}
    tests = [
        {
            "interval": "1m",
            "input_series": given,
            "alert_rule_test": [{"alertname": alert, "eval_time": f"{minute}m", "exp_alerts": expected}],
        }
        for given, expected in [(firing, [fired]), *((each, []) for each in quiet)]
    ]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(prometheus.ALERTS)], "tests": tests}))

    prometheus.promtool("test", "rules", tmp_path / "test.yaml")


def test_the_rules_and_the_dashboards_queries_are_well_formed(tmp_path):
    queries = prometheus.dashboard_queries((prometheus.MONITORING / "dashboard.json").read_text())
    rules = [{"record": f"query:{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))

    prometheus.promtool("check", "rules", prometheus.ALERTS, tmp_path / "rules.yaml")


def test_any_alert_and_nothing_else_can_be_disabled():
    schema = json.loads((prometheus.MONITORING.parent / "values.schema.json").read_text())

    assert schema["properties"]["monitoring"]["properties"]["alerts"]["properties"]["disabled"]["items"] == {
        "enum": list(RULES)
    }
