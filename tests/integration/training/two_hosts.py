"""Two ranks in network namespaces of their own, whose host names resolve to loopback. Run it under `unshare -rnu`."""

import ctypes
import os
import socket
import subprocess
from datetime import timedelta

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401 (stands for NCCL: a default group without gloo)

from trainer_sidecar.distributed import control_group

CLONE_NEWNET = 0x40000000


def configure(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


socket.sethostname("127.0.1.1")
control_group._TIMEOUT = timedelta(seconds=20)
parent, child = socket.socketpair()
if pid := os.fork():
    parent.recv(1)
    configure(f"link add host0 type veth peer name host1 netns {pid}")
    parent.send(b".")
else:
    assert ctypes.CDLL(None).unshare(CLONE_NEWNET) == 0
    child.send(b".")
    child.recv(1)
rank = int(not pid)
configure("link set lo up", f"address add 10.0.0.{rank + 1}/24 dev host{rank}", f"link set host{rank} up")

store = dist.TCPStore("10.0.0.1", 29500, 2, is_master=rank == 0, timeout=control_group._TIMEOUT)
dist.init_process_group("fake", store=store, rank=rank, world_size=2)
ranks = control_group.ControlGroup(store, rank, 2)
total = ranks.gather_broadcast(lambda: rank + 1, sum)
if pid:
    os.waitpid(pid, 0)
    print("total", total)
