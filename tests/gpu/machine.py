"""What these tests run on: NCCL ranks that share a GPU, or without one, gloo ranks on CPUs."""

import pytest
import torch

from tests.gpu.sharing import SHARED_GPU

ON_GPU = torch.cuda.device_count() > 0
DEVICE, BACKEND = ("cuda", "nccl") if ON_GPU else ("cpu", "gloo")
POD_ENV = {
    **SHARED_GPU,
    "NCCL_HOSTID": "rank-$(RANK)",
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # for deterministic kernels
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a CUDA device")
