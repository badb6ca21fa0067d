import pytest

from trainer_sidecar.protocol.pod import AttemptReport, HealthVerdict, RankFailure
from trainer_sidecar.supervisor.preflight.verdicts import CudaFindings, GpuFindings, cuda_health, ends_by_fault

HEALTHY, UNKNOWN, UNHEALTHY = HealthVerdict.HEALTHY, HealthVerdict.UNKNOWN, HealthVerdict.UNHEALTHY
ONE = (GpuFindings(),)
CHOSEN, GIVEN = "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"

CASES = {
    "all is well": (CudaFindings(0, gpus=ONE, nvml_gpus=1), {GIVEN: "GPU-a,GPU-a"}, HEALTHY),
    "no NVML": (CudaFindings(0, gpus=ONE), {}, UNKNOWN),
    "no libcuda": (CudaFindings(nvml_gpus=8), {}, UNKNOWN),
    "a stub hides the real libcuda": (CudaFindings(34, nvml_gpus=8), {}, UNKNOWN),
    "a compat libcuda does not fit": (CudaFindings(803, nvml_gpus=8), {}, UNKNOWN),
    "a compat libcuda and no GPU": (CudaFindings(999), {GIVEN: "all"}, UNKNOWN),
    "a driver and no GPU": (CudaFindings(100, nvml_gpus=0), {GIVEN: "none"}, UNKNOWN),
    "all are hidden": (CudaFindings(100, nvml_gpus=8), {CHOSEN: "", GIVEN: "GPU-a"}, UNKNOWN),
    "some are hidden": (CudaFindings(0, gpus=ONE, nvml_gpus=8), {CHOSEN: "3"}, HEALTHY),
    "more are chosen than given": (CudaFindings(0, gpus=ONE, nvml_gpus=1), {CHOSEN: "0,1,2,3"}, HEALTHY),
    "the chosen one is gone": (CudaFindings(100, nvml_gpus=1), {CHOSEN: "0"}, UNHEALTHY),
    "NVML has more": (CudaFindings(0, gpus=ONE, nvml_gpus=2), {}, UNHEALTHY),
    "the pod was given more": (CudaFindings(0, gpus=ONE, nvml_gpus=1), {GIVEN: "GPU-a,GPU-b"}, UNHEALTHY),
    "only the device files are left": (CudaFindings(999, device_files=True), {}, UNHEALTHY),
    "the fabric is not ready": (CudaFindings(802, nvml_gpus=8), {}, UNHEALTHY),
    "one MIG instance shows": (CudaFindings(0, gpus=ONE, nvml_gpus=2, mig=True), {GIVEN: "MIG-a,MIG-b"}, HEALTHY),
    "the MIG instance is gone": (CudaFindings(100, nvml_gpus=1, mig=True), {GIVEN: "MIG-a"}, UNHEALTHY),
    "no MIG instance was given": (CudaFindings(100, nvml_gpus=1, mig=True), {}, UNKNOWN),
}


@pytest.mark.parametrize("case", CASES)
def test_a_missing_gpu_is_distinguished_from_one_that_never_was_there(case):
    findings, env, verdict = CASES[case]
    health = cuda_health(findings, env, seen_before=0)
    assert health.verdict is verdict
    assert bool(health.message) == (verdict is not HEALTHY)


@pytest.mark.parametrize(
    ("findings", "seen_before", "may_be_transient"),
    [
        (CudaFindings(803), 1, True),
        (CudaFindings(100, device_files=True), 8, True),
        (CudaFindings(0, gpus=ONE, nvml_gpus=2), 2, True),
        (CudaFindings(802, nvml_gpus=8), 0, True),
        (CudaFindings(0, gpus=(GpuFindings(error="not ready", error_code=802),), nvml_gpus=1), 0, True),
        (CudaFindings(0, gpus=ONE, nvml_gpus=2), 0, False),
        (CudaFindings(0, gpus=(GpuFindings(error="ECC", error_code=214),), nvml_gpus=2), 2, False),
    ],
)
def test_gpus_that_a_pod_has_lost_or_that_are_not_ready_prove_nothing_of_the_node(
    findings, seen_before, may_be_transient
):
    health = cuda_health(findings, {}, seen_before)
    assert (health.verdict, health.may_be_transient) == (UNHEALTHY, may_be_transient)


@pytest.mark.parametrize(
    ("alive", "stopping", "exit_code", "fault"),
    [(0, False, 0, False), (1, False, 0, True), (0, False, 1, True), (0, True, 143, False), (0, True, 1, True)],
)
def test_which_attempts_end_by_a_fault(alive, stopping, exit_code, fault):
    failures = (RankFailure(0, exit_code, 0.0),) if exit_code else ()
    assert ends_by_fault(AttemptReport(1, alive=alive, stopping=stopping, failures=failures), "SIGUSR1") is fault
