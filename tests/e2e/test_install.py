"""Installing and upgrading the chart, and its real image."""

import json

import pytest
import yaml

from rtj.cluster.signals import NodeSignal, SignalKind
from rtj.control.config import settings_from
from rtj.sandbox.chart import VALUES
from tests.e2e import deployment
from tests.e2e.cluster import CommandFailed
from tests.e2e.deployment import NAMESPACE
from tests.e2e.jobs import IDLE
from tests.jobs.steered import KILL

CHART = ("rtj", "charts/rtj", NAMESPACE, "--values=-")
CRD = "crd/resilienttrainingjobs.rtj.dev"

TRAINER = {"name": "trainer", "env": [{"name": "NCCL_DEBUG", "value": "WARN"}]}
DEFAULTS = {"runPolicy": {"backoffLimit": 7}, "template": {"spec": {"containers": [TRAINER]}}}


def helm(cluster, *arguments, **values):
    return cluster.helm(
        *arguments, *(["--timeout=90s"] if "--wait" in arguments else []), stdin=json.dumps(VALUES | values)
    )


def remove_everything(cluster):
    cluster.helm("uninstall", "rtj", NAMESPACE, "--wait", "--ignore-not-found")
    cluster.kubectl("delete", CRD, "--ignore-not-found")


@pytest.mark.slow
def test_the_rendered_chart_works_with_client_side_apply_and_takes_over_running_jobs(job):
    cluster = job.cluster
    remove_everything(cluster)
    rendered = helm(cluster, "template", *CHART, "--include-crds")
    try:
        cluster.kubectl("apply", "--filename=-", stdin=rendered)
        deployment.wait_until_serving(cluster)
        job.apply(IDLE).wait_for_phase("Running")

        cluster.kubectl("apply", "--filename=-", stdin=helm(cluster, "template", *CHART))  # with another CA
        deployment.wait_until_serving(cluster)

        assert job.finish()["attempt"] == 1
    finally:
        cluster.kubectl("delete", "--filename=-", "--cascade=foreground", stdin=rendered)
        helm(cluster, "install", *CHART, "--wait")


@pytest.mark.timeout(900)  # it may be the one to build the image
def test_the_real_image_takes_a_job_at_once_and_an_upgrade_restarts_nothing(job, real_image):
    cluster = job.cluster
    repository, tag = real_image.split(":")
    image = {"repository": repository, "tag": tag, "pullPolicy": "Never"}
    remove_everything(cluster)
    cluster.kubectl("label", "--overwrite", "namespace", "rtj-system", "pod-security.kubernetes.io/enforce=restricted")
    try:
        helm(cluster, "install", *CHART, "--wait", image=image, jobDefaults=DEFAULTS)
        job.apply().wait_for_steps()
        pods = job.pod_uids()
        assert job.pods()[0]["spec"]["initContainers"][0]["image"] == real_image
        look = "import importlib.util as i, os, rtj; print(os.getuid(), i.find_spec('torch'), rtj.__file__)"
        uid, torch, source = cluster.kubectl("exec", NAMESPACE, "deployment/rtj", "--", "python", "-c", look).split()
        assert (uid, torch) == ("65532", "None")
        assert "site-packages" in source
        job.run_in_rank(1, KILL)
        job.wait_for_recovery()
    finally:
        helm(cluster, "upgrade", *CHART, "--install", "--wait")

    second = job.another("second").apply(("true",), replicas=1)
    assert second.wait_for_phase("Succeeded")["attempt"] == 1
    status = job.wait_for_more_steps(attempt=2).status
    assert (status["attempt"], job.pod_uids()) == (2, pods)
    job.evict(2)
    assert job.wait_for_recovery(2)["rank"] == 2

    # The upgrade took the defaults away, but only from new jobs.
    assert ("defaults" in second.status, status["defaults"]) == (False, DEFAULTS)
    assert job.cluster.kubectl("exec", job.pod_name(2), "--", "printenv", "NCCL_DEBUG") == "WARN\n"
    assert "NCCL_DEBUG" not in json.dumps([second.pods(), cluster.get("rtj", job.name)["spec"]["template"]])


def rendered_env(cluster, **values):
    documents = yaml.safe_load_all(helm(cluster, "template", *CHART, **values))
    [operator] = next(each for each in documents if each["kind"] == "Deployment")["spec"]["template"]["spec"][
        "containers"
    ]
    return {each["name"]: json.loads(each["value"]) for each in operator["env"] if "value" in each}


def test_values_extend_and_override_the_tables_and_cloud_polling_is_off_by_default(cluster):
    signals = {
        "ours": {"kind": "Label", "keys": ["example.com/broken"], "meaning": "Unhealthy"},
        "karpenter": {"meaning": "Advice"},
    }
    signs = [NodeSignal(SignalKind.LABEL, "example.com/broken"), NodeSignal(SignalKind.TAINT, "karpenter.sh/disrupted")]

    env = rendered_env(cluster, signals=signals, quarantine={"duration": "10m"})

    settings = settings_from(env["RTJ_POLICY"])
    assert [finding.meaning for finding in settings.signals.classify(signs)] == ["Unhealthy", "Advice"]
    assert (settings.quarantine_seconds, settings.quarantine_strikes) == (600, 3)
    assert "cloud_endpoint" not in env["RTJ_SIDECAR"]


@pytest.mark.parametrize("row", [{"karpenter": {"meaning": "Doom"}}, {"karpentr": {"meaning": "Advice"}}], ids=str)
def test_helm_refuses_a_bad_row_by_name(cluster, row):
    with pytest.raises(CommandFailed, match=next(iter(row))):
        rendered_env(cluster, signals=row)


def test_helm_refuses_a_misspelt_default_by_name(cluster):
    with pytest.raises(CommandFailed, match="runPolicie"):
        rendered_env(cluster, jobDefaults={"runPolicie": {}})
