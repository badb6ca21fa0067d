"""Whole logs, cut as a supervisor cuts them. The stacks are those that torch 2.11 printed on a GPU."""

from pathlib import Path

import pytest

from rtj.cluster.error_patterns import ErrorPatternTable
from trainer_sidecar.supervisor import output

ABORT = Path(__file__).with_name("logs").joinpath("illegal_access.log").read_text()
ILLEGAL_ACCESS = "CUDA error: an illegal memory access was encountered"
FRAMES = "".join(f'  File "/venv/lib/python3.12/site-packages/torch/a.py", line {line} in run\n' for line in range(40))
THREADS = "".join(f"Thread 0x00007f{number:010x} (most recent call first):\n{FRAMES}\n" for number in range(30))
FAULTHANDLER = f"Fatal Python error: Aborted\n\n{THREADS}Extension modules: {'numpy._core.umath, ' * 200}(total: 200)\n"
EVENTS = "[rank0]:[W102 13:17:37.5 CUDAEvent.h:57] Warning: CUDA warning: an error (function ~CUDAEvent)\n" * 100
REMOTE = "ncclRemoteError: A call failed possibly due to a network error.\nLast error:\n"


@pytest.mark.parametrize("afterwards", ["", FAULTHANDLER, EVENTS], ids=["alone", "with faulthandler", "with events"])
@pytest.mark.parametrize(
    ("text", "role", "cause"),
    [
        (ILLEGAL_ACCESS, "Culprit", "Code"),
        ("CUDA error: uncorrectable ECC error encountered", "Culprit", "Node"),
        ("CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error", "Unclear", "Unknown"),
        ("CUDA error: system not yet initialized", "Unclear", "Unknown"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "Unclear", "Unknown"),
        ("CUDA error: unknown error", "Unclear", "Unknown"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", "Culprit", "Memory"),
        ("ncclUnhandledCudaError\nLast error:\nCuda failure 2 'out of memory'", "Culprit", "Memory"),
        (
            "ncclSystemError\nLast error:\nError while creating shared memory segment /dev/shm/nccl-Ab3 (size 9637888),"
            " error: No space left on device (28)",
            "Culprit",
            "Memory",
        ),
        (f"{REMOTE}NET/IB: Got completion from peer 10.0.0.2<4242> with status=12", "Unclear", "Unknown"),
        (f"{REMOTE}socketProgress: Connection closed by remote peer localhost<42206>", "Victim", "Unknown"),
    ],
)
def test_an_error_is_known_behind_the_dumps_that_follow_it(text, role, cause, afterwards):
    tail = output.error_tail((ABORT.replace(ILLEGAL_ACCESS, text) + afterwards).encode())

    row = ErrorPatternTable().classify(134, tail)

    assert (row.role, row.cause, text in tail) == (role, cause, True)


def test_a_server_that_is_busy_is_not_taken_for_a_gpu():
    patterns = ErrorPatternTable()
    assert patterns.classify(1, "OSError: the server is busy or unavailable") == patterns.classify(1, "OSError: no")


def test_the_thread_that_crashed_keeps_its_innermost_frames():
    dump = f"Fatal Python error: Segmentation fault\n\n{THREADS}Current thread 0x7f (most recent call first):\n{FRAMES}"

    tail = output.error_tail(dump.encode())

    assert tail.startswith("Fatal Python error: Segmentation fault\n\nCurrent thread")
    assert tail.endswith("line 7 in run\n")
