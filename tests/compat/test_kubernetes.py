"""Some of the end-to-end tests, on the oldest Kubernetes that the chart accepts."""

import json
import os
import sys
from pathlib import Path

import pytest

from rtj.cli.doctor.cluster import OLDEST_KUBERNETES
from rtj.sandbox import Sandbox
from tests.packages import REPOSITORY, run

VERSION = "1.29.4"
# They lean on what changes between releases: CEL, admission, native sidecars, evictions and pods' conditions.
TESTS = (
    "test_manifests.py::test_a_mistake_is_refused_by_name",
    "test_manifests.py::test_what_a_running_job_may_not_change_can_be_changed_while_it_is_suspended",
    "test_manifests.py::test_a_restricted_namespace_another_user_and_a_read_only_root",
    "test_restarts.py::TestOneJob::test_a_killed_container_is_replaced_and_a_killed_sidecar_goes_unnoticed",
    "test_preemption.py::TestOneJob::test_a_node_tainted_15_seconds_before_it_loses_power_loses_no_step",
    "test_nodes.py::TestOneJob::test_training_goes_on_elsewhere_long_before_a_powered_off_node_is_not_ready",
    "test_injection.py::test_the_example_saves_before_an_eviction_and_completes",
)


def test_the_oldest_kubernetes(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert tuple(map(int, VERSION.split(".")[:2])) == OLDEST_KUBERNETES
    monkeypatch.setenv("RTJ_SANDBOX_KUBERNETES", VERSION)
    sandbox = Sandbox(tmp_path)
    sandbox.up(values=["statusIntervalSeconds=1"])
    try:
        assert json.loads(sandbox.kubectl("get", "--raw=/version"))["gitVersion"].startswith(f"v{VERSION}")
        env = os.environ | {"RTJ_TEST_SANDBOX": str(tmp_path)}
        print(run(sys.executable, "-m", "pytest", *(f"tests/e2e/{name}" for name in TESTS), cwd=REPOSITORY, env=env))
    finally:
        sandbox.down(purge=True)
