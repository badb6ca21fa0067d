# Error patterns: whether a failed rank caused the failure, and why, judged by its exit code and the end of its stderr.
#
# To add one, add a row here (docs/signals.md explains the fields), and add the row's name to the list of built-in rows
# under `errorPatterns` in charts/rtj/values.schema.json. The first row that matches counts.
# The patterns come from each row's source. The roles and causes are rtj's own judgement.

gpu-hardware:
  patterns:
    - uncorrectable ECC error
    - uncorrectable NVLink error
    - fallen off the bus
  role: Culprit
  cause: Node
  source: the error strings of CUDA and NVIDIA's driver, unconfirmed on a GPU
fatal-xid:  # the Xids that GKE or EKS treats as fatal
  patterns:
    - 'Xid\W{0,3}(PCI:[^)]*\): )?(46|48|54|62|63|64|74|79|95|110|119|120|123|136|140|142|143|151|155|156|158)\b'
  role: Culprit
  cause: Node
  source: >-
    github.com/GoogleCloudPlatform/container-engine-accelerators, pkg/gpu/nvidia/health_check;
    github.com/aws/eks-node-monitoring-agent, monitors/nvidia/dcgm/dcgm_policies.go
unkillable:
  patterns: ['a process of attempt \d+ can''t be killed']
  role: Culprit
  cause: Node
  source: rtj's supervisor, of a rank that is stuck in a driver
no-gpu:  # a lost GPU or a wrong CUDA_VISIBLE_DEVICES: the preflight checks before the restart tell which
  patterns: [no CUDA-capable device]
  role: Culprit
  source: the error strings of CUDA, unconfirmed on a GPU
gpu-memory:
  patterns:
    - (CUDA|HIP) out of memory
    - 'CUDA (driver )?error: out of memory'
    - CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_ALLOC_FAILED
    - Cuda failure (2 )?'out of memory'
    - Failed to CUDA [cm]alloc
  role: Culprit
  cause: Memory
  advice: >-
    The GPU ran out of memory: lower the batch size on each rank, or use activation checkpointing or sharding.
  source: github.com/pytorch/pytorch, c10/cuda/CUDACachingAllocator.cpp; the texts of CUDA's libraries and NCCL 2.28
shared-memory:
  patterns:
    - 'killed by signal: Bus error'
    - insufficient shared memory
    - unable to allocate shared memory
    - '(failed to extend|shared memory segment) /dev/shm/nccl-.*No space left'
  exitCodes: [135]
  role: Culprit
  cause: Memory
  advice: >-
    Most likely /dev/shm is full: raise the sizeLimit of the volume that is mounted there and the trainer's memory
    limit, or use fewer DataLoader workers.
  source: github.com/pytorch/pytorch, torch/csrc/DataLoader.cpp; the texts of NCCL 2.28; 135 is SIGBUS
host-memory:
  patterns: [\bMemoryError\b, 'std::bad_alloc', 'DefaultCPUAllocator: can''t allocate memory', \bOOMKilled\b]
  role: Culprit
  cause: Memory
  advice: >-
    The container ran out of memory: raise the trainer's resources.limits.memory, which /dev/shm counts against too,
    or use fewer DataLoader workers.
  source: Python, libstdc++, torch's CPU allocator, and the kubelet's reason for an OOM kill
kernel-bug:
  patterns: [device-side assert triggered, illegal memory access]
  role: Culprit
  cause: Code
  source: the error strings of CUDA 13; the second was seen on a GPU
killed:  # a lost peer never causes this exit code or the next, whatever the rank printed
  exitCodes: [137]
  role: Culprit
  source: 137 is SIGKILL
segfault:
  exitCodes: [139]
  role: Culprit
  cause: Code
  source: 139 is SIGSEGV
gpu-or-fabric:  # before lost-peer, since torch reports some of these as a lost peer
  patterns:
    - Invalid access of peer GPU memory over nvlink
    - system not yet initialized
    - CUDA-capable device.* busy or unavailable
    - 'CUDA (driver )?error: unknown error'
    - CUDA unknown error
    - 'NET/IB ?: Got completion from peer'
  role: Unclear
  source: the texts of CUDA 13 and NCCL 2.28, unconfirmed on a faulty GPU or link
lost-peer:
  patterns:
    - Connection closed by peer
    - Connection reset by peer
    - Read error
    - Timed out waiting
    - Failed to recv, got 0 bytes
    - Watchdog caught collective operation timeout
    - ncclRemoteError
    - NCCL communicator was aborted
    - connectFullMesh failed
    - gloo/transport/tcp/pair\.cc
    - DistNetworkError
  role: Victim
  source: github.com/pytorch/pytorch, torch/csrc/distributed/c10d, and gloo in torch 2.13
lost-mpi-peer:
  patterns:
    - has lost communication with a remote daemon
    - 'rtj: mpirun lost touch with the pod'
    - peer process has unexpectedly disconnected
  role: Victim
  source: the help texts of Open MPI 4.1, and rtj's remote shell
nccl-or-cuda:
  patterns: [ncclSystemError, ncclUnhandledCudaError, unspecified launch failure]
  role: Unclear
  source: github.com/pytorch/pytorch, torch/csrc/distributed/c10d
