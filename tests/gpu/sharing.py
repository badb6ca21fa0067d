"""Several NCCL ranks on one GPU.

NCCL refuses two ranks with the same host and GPU. So each rank also sets NCCL_HOSTID to a name of its own, and NCCL
connects them as it would hosts, by sockets. Ranks take turns on the GPU, so a collective takes milliseconds.
"""

SHARED_GPU = {
    "NCCL_NET": "Socket",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_BUFFSIZE": str(32 << 20),  # what a rank can send in one turn
}
