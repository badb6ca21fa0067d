"""The checks before ranks start. The driver is a fake one in C, and NVRx a fake module."""

import os
import shutil
import subprocess
from itertools import groupby
from pathlib import Path

import pytest

from tests.integration.supervisor.pod import is_alive, read_pid
from tests.waiting import wait_for
from trainer_sidecar.protocol.pod import TERMINATED_EXIT_CODE, Health, HealthVerdict, PreflightConfig
from trainer_sidecar.supervisor.preflight import verdicts
from trainer_sidecar.supervisor.preflight.gate import may_have_driver

pytestmark = pytest.mark.skipif(may_have_driver({}), reason="a real driver would be checked too")

CHECKING, HEALTHY, UNKNOWN, UNHEALTHY = (
    HealthVerdict.CHECKING,
    HealthVerdict.HEALTHY,
    HealthVerdict.UNKNOWN,
    HealthVerdict.UNHEALTHY,
)

FAKE_NVRX = """
import logging, os, types

class GPUHealthCheck:
    def __init__(self):
        self.enabled = "NVRX_DISABLED" not in os.environ
        self.pynvml = types.SimpleNamespace(
            NVML_FI_DEV_GET_GPU_RECOVERY_ACTION=230,
            nvmlDeviceGetCount=lambda: 2,
            nvmlDeviceGetHandleByIndex=lambda index: index,
            nvmlDeviceGetHandleByPciBusId=lambda bus_id: int(bus_id.split(b":")[1]),
        )

    def __call__(self):
        gpus = map(self.pynvml.nvmlDeviceGetHandleByIndex, range(self.pynvml.nvmlDeviceGetCount()))
        if self.enabled and 1 in gpus and "NVRX_SAYS" in os.environ:
            logging.getLogger("nvrx").warning(os.environ["NVRX_SAYS"])
            return False
        return True
"""


@pytest.fixture(scope="session")
def fake_driver(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("fake_driver.c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / verdicts.CUDA_LIBRARY, source], check=True)
    shutil.copy(folder / verdicts.CUDA_LIBRARY, folder / verdicts.NVML_LIBRARY)
    return folder


@pytest.fixture
def start_gpu_pod(start_pod, folder, fake_driver):
    def start(*command, faults=(), **env):
        for name, value in dict(faults).items():
            (folder / name).write_text(str(value))
        return start_pod(*command, LD_LIBRARY_PATH=str(fake_driver), FAKE_DRIVER=str(folder), **env)

    return start


def verdict_of(pod):
    return pod.wait(lambda report: report.health.verdict is not CHECKING, "a verdict").health


def verdicts_so_far(pod):
    return [verdict for verdict, _ in groupby(report.health.verdict for report in pod.reports)]


def shell(script, **settings):
    return PreflightConfig(command=("sh", "-c", script), **settings)


def test_without_a_driver_the_verdict_is_immediate_also_after_a_fault(start_pod):
    pod = start_pod("false")
    assert pod.report.health.verdict is CHECKING

    assert pod.train(1).failures
    assert pod.train(2).failures

    assert verdicts_so_far(pod) == [CHECKING, UNKNOWN]
    assert "no NVML" in pod.report.health.message
    assert all(report.run.started_at for report in pod.reports if report.run)


def test_ranks_wait_for_the_command_which_has_the_containers_environment(start_pod, folder):
    os.mkfifo(folder / "go")
    pod = start_pod("true", GREETING="hello")
    pod.send_desired(preflight=shell("echo $GREETING from $PWD; sleep 600 & echo $! > left; cat go"))
    pod.begin(1)
    left_behind = read_pid(folder / "left")
    assert (pod.report.health.verdict, pod.report.ready_stage, pod.report.run.started_at) == (CHECKING, 1, None)

    (folder / "go").write_text("")

    assert pod.wait_until_ranks_end().failures == ()
    assert pod.report.health.verdict is UNKNOWN
    wait_for(lambda: f"hello from {folder}" in pod.log, "the check's output")
    wait_for(lambda: not is_alive(left_behind), "the end of what the check left behind")


def test_a_failed_command_is_final_and_no_rank_starts(start_pod):
    pod = start_pod("true")
    pod.send_desired(preflight=shell("seq 2000; echo link is down >&2; exit 3"))
    health = verdict_of(pod)
    assert health.verdict is UNHEALTHY
    assert health.message.startswith("The preflight command `sh -c")
    assert "exited with code 3" in health.message
    assert health.message.endswith("2000\nlink is down")
    assert len(health.message) <= 1000

    pod.send_desired(preflight=PreflightConfig(enabled=False))
    pod.begin(1)
    assert (pod.report.health, pod.report.run.started_at) == (health, None)


def test_a_command_that_cannot_be_run_fails_the_job_and_not_the_node(start_pod):
    pod = start_pod("true")
    pod.send_desired(preflight=PreflightConfig(command=("./no-such-check",)))
    assert verdict_of(pod).verdict is HealthVerdict.MISCONFIGURED

    pod.begin(1)

    run = pod.report.run
    assert (run.fatal.reason, run.started_at) == ("InvalidPreflightCommand", None)
    assert "can't run ./no-such-check" in run.fatal.message


def test_a_command_that_could_be_run_before_is_not_taken_for_a_typo(start_pod):
    pod = start_pod("false")
    pod.send_desired(preflight=shell("mkdir once || exit 127"))
    pod.train(1)
    pod.begin(2)
    assert verdict_of(pod).verdict is UNHEALTHY


def test_switching_the_checks_off_ends_a_running_one(start_pod, folder):
    pod = start_pod("true")
    pod.send_desired(preflight=shell("sleep 600 & echo $! > pid; wait"))
    pid = read_pid(folder / "pid")
    pod.send_desired(preflight=shell("exit 1", enabled=False))
    assert verdict_of(pod) == Health(UNKNOWN, "")
    wait_for(lambda: not is_alive(pid), "the end of the check")


def test_only_a_fault_brings_a_recheck_and_only_once_the_old_ranks_are_gone(start_pod, folder):
    rank = "sleep 600 & echo $! > pid$RTJ_ATTEMPT; test $RTJ_ATTEMPT != 1 && wait"
    pod = start_pod("sh", "-c", rank)
    is_running = "grep -qs ') [^ZX]' /proc/$pid/stat"  # `kill -0` would also find a zombie, which holds nothing
    pod.send_desired(preflight=shell(f"echo >> checks; for pid in $(cat pid*); do ! {is_running} || exit 1; done"))

    def checks_before(attempt):
        pod.begin(attempt)
        read_pid(folder / f"pid{attempt}")
        return len((folder / "checks").read_text())

    assert checks_before(1) == 1
    pod.wait_until_ranks_end()
    assert checks_before(2) == 2  # after a crash
    assert checks_before(3) == 3  # after live ranks were killed
    pod.amend(stop=True)
    pod.wait_until_ranks_end()
    assert checks_before(4) == 3  # after an orderly stop

    pod.send_desired(attempt=None, leave=True)
    assert pod.exit_code() == TERMINATED_EXIT_CODE
    assert len((folder / "checks").read_text()) == 3
    assert verdicts_so_far(pod)[:6] == [CHECKING, UNKNOWN] * 3


@pytest.mark.parametrize(
    ("faults", "verdict", "text"),
    [
        ({}, HEALTHY, ""),
        ({"context": 214}, UNHEALTHY, "GPU 1 (0000:01:00.0): cuDevicePrimaryCtxRetain gave CUDA_ERROR_ECC"),
        ({"context": 2}, UNKNOWN, "GPU 1 has no free memory"),
        ({"stuck_bits": 1}, UNHEALTHY, "GPU 1 (0000:01:00.0): what was read"),
        ({"idle_thread": 1}, UNHEALTHY, "GPU 1 (0000:01:00.0): what was read"),
        ({"compiler": 221}, HEALTHY, ""),
        ({"init": 100}, UNHEALTHY, "CUDA finds 0 of the pod's 2 GPU(s)"),
        ({"crash": 1}, UNHEALTHY, "The CUDA check exited with code 137"),
        ({"init": 34, "nvml_init": 9}, UNKNOWN, "no NVML"),
        ({"mig": 1, "count": 1}, HEALTHY, ""),
        ({"mode": 3, "context": 46}, UNKNOWN, "GPU 1 is in exclusive-process mode, and in use"),
    ],
)
def test_the_cuda_check(start_gpu_pod, faults, verdict, text):
    pod = start_gpu_pod("true", faults=faults)
    pod.send_desired()
    assert verdict_of(pod).verdict is verdict
    assert text in pod.report.health.message
    assert verdicts.CUDA_LIBRARY not in Path(f"/proc/{pod.process.pid}/maps").read_text()


def test_an_exclusive_gpu_is_left_to_a_command_that_is_still_getting_ready(start_gpu_pod):
    pod = start_gpu_pod("sleep", "600", faults={"mode": 3, "context": 214})
    pod.send_desired(prestart=True)
    assert verdict_of(pod) == Health(UNKNOWN, "GPU 0 is in exclusive-process mode")


def test_a_wedged_driver_times_out(start_gpu_pod):
    pod = start_gpu_pod("true", faults={"hang": 1})
    pod.send_desired(preflight=PreflightConfig(timeout_seconds=0.3))
    assert verdict_of(pod) == Health(UNHEALTHY, "The CUDA check timed out")
    children = Path(f"/proc/{pod.process.pid}/task/{pod.process.pid}/children")
    wait_for(lambda: not children.exists() or not children.read_text(), "the end of the probe")


def test_a_fabric_that_is_coming_up_is_waited_for(start_gpu_pod, folder):
    pod = start_gpu_pod("true", faults={"init": 802})
    pod.send_desired()
    wait_for(lambda: "error 802" in pod.log, "the first try")
    (folder / "init").unlink()
    verdict_of(pod)
    assert verdicts_so_far(pod) == [CHECKING, HEALTHY]


@pytest.mark.slow
def test_a_fabric_that_stays_down_costs_the_pod_and_only_suspects_the_node(start_gpu_pod):
    pod = start_gpu_pod("true", faults={"init": 802})
    pod.send_desired(preflight=PreflightConfig(timeout_seconds=3))
    health = verdict_of(pod)
    assert (health.verdict, health.may_be_transient) == (UNHEALTHY, True)
    assert "(802)" in health.message


def test_a_gpu_that_vanished_in_a_crash_keeps_the_next_ranks_from_starting(start_gpu_pod):
    pod = start_gpu_pod("sh", "-c", "echo 1 > count; exit 1", CUDA_VISIBLE_DEVICES="1,0")
    assert pod.train(1).failures
    pod.begin(2)
    assert "CUDA finds 1 of the pod's 2 GPU(s)" in verdict_of(pod).message
    assert verdicts_so_far(pod) == [CHECKING, HEALTHY, CHECKING, UNHEALTHY]
    assert pod.report.health.may_be_transient
    assert pod.report.run.started_at is None


@pytest.mark.parametrize(
    ("source", "gpus", "env", "verdict", "text"),
    [
        (FAKE_NVRX, 2, {"NVRX_SAYS": "needs a reset"}, UNHEALTHY, "GPUHealthCheck failed: needs a reset"),
        (FAKE_NVRX, 1, {"NVRX_SAYS": "needs a reset", "CUDA_VISIBLE_DEVICES": "0"}, HEALTHY, ""),
        (FAKE_NVRX, 2, {"NVRX_SAYS": "NVML Error: Insufficient Permissions"}, UNKNOWN, "Insufficient"),
        (FAKE_NVRX, 2, {"NVRX_DISABLED": "1"}, UNKNOWN, "GPUHealthCheck could not run"),
        ("import not_installed", 2, {}, UNKNOWN, "No module named 'not_installed'"),
    ],
    ids=["sick", "sick but another pod's", "not allowed", "disabled", "broken"],
)
def test_nvrx(start_gpu_pod, folder, source, gpus, env, verdict, text):
    package = folder / "site/nvidia_resiliency_ext"
    (package / "shared_utils").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "shared_utils/health_check.py").write_text(source)
    pod = start_gpu_pod("true", faults={"count": gpus}, PYTHONPATH=str(package.parent), **env)
    pod.send_desired()
    assert verdict_of(pod).verdict is verdict
    assert text in pod.report.health.message


def test_ranks_start_cold_if_other_code_than_torchs_has_initialized_cuda(start_gpu_pod, folder):
    pytest.importorskip("torch")
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    (folder / "train.py").touch()

    [warning] = start_gpu_pod("python", "train.py", PYTHONPATH=str(folder / "site")).wait_until_ready().warnings

    assert (warning.reason, "CUDA was initialized" in warning.message) == ("ColdStart", True)


def test_after_a_fault_nvrx_is_asked_while_the_cuda_check_runs(start_gpu_pod, folder):
    package = folder / "site/nvidia_resiliency_ext"
    (package / "shared_utils").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "shared_utils/health_check.py").write_text(f"open({str(folder / 'asked')!r}, 'w')\n{FAKE_NVRX}")
    pod = start_gpu_pod("sh", "-c", "rm asked; echo 1 > hang; exit 1", PYTHONPATH=str(package.parent))
    assert pod.train(1).failures

    pod.begin(2)

    wait_for((folder / "asked").exists, "NVRx's check")
    assert pod.report.health.verdict is CHECKING
