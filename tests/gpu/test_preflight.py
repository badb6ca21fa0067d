"""The preflight checks and the fork server, against a real driver."""

import pytest

from tests.gpu.machine import needs_gpu
from trainer_sidecar.protocol.pod import HealthVerdict

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("env", "verdict"),
    [({}, HealthVerdict.HEALTHY), ({"CUDA_VISIBLE_DEVICES": ""}, HealthVerdict.UNKNOWN)],
    ids=["all", "hidden"],
)
def test_working_gpus_pass_before_the_first_attempt_and_after_a_crash(start_pod, env, verdict):
    pod = start_pod("false", **env)
    for attempt in (1, 2):
        pod.begin(attempt)
        health = pod.wait(lambda report: report.health.verdict is not HealthVerdict.CHECKING, "a verdict").health
        assert health.verdict is verdict, health.message
        assert pod.wait_until_ranks_end().failures


def test_the_cuda_checks_kernel_loads(start_pod):
    """The check would silently do without a kernel that the driver can't compile."""
    code = """
from trainer_sidecar.supervisor.preflight import cuda_check
cuda = cuda_check._Cuda()
cuda("cuInit", 0)
cuda_check._write_and_read(cuda, cuda_check.c_int(0))
assert cuda_check._load_kernel(cuda)
"""
    assert start_pod("python", "-c", code).train().failures == ()


def test_ranks_start_cold_and_find_their_gpu_if_a_sitecustomize_has_initialized_cuda(start_pod, folder):
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text("import ctypes\nassert ctypes.CDLL('libcuda.so.1').cuInit(0) == 0")
    (folder / "train.py").write_text("import torch\nassert torch.ones(1, device='cuda').item() == 1")
    pod = start_pod("python", "train.py", PYTHONPATH=str(folder / "site"))

    [warning] = pod.wait_until_ready().warnings

    assert "CUDA was initialized" in warning.message
    assert pod.train().failures == ()
