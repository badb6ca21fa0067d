"""One of torchft's replica groups. It heals from a peer, so it saves nothing. The arguments are train.py's."""

import os
import signal
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist
import torchft
import work
from marks import PODS, end_step, mark_start

_TIMEOUT = timedelta(seconds=float(sys.argv[5]))


class Averaging(torchft.Optimizer):
    """torchft's own DDP wrapper fails an assertion on gloo when a peer leaves in mid-step, which ends every replica."""

    def step(self):
        gradients = [parameter.grad.view(-1) for parameter in model.parameters()]
        flat = torch.cat(gradients)
        self.manager.allreduce(flat).wait()
        torch.split_with_sizes_copy(flat, [len(each) for each in gradients], out=gradients)
        super().step()


replica = os.environ["RANK"] = os.environ["REPLICA"]
mark_start()
store = dist.TCPStore(socket.gethostname(), 0, is_master=True, wait_for_workers=False)
manager = torchft.Manager(
    pg=torchft.ProcessGroupGloo(timeout=_TIMEOUT),
    load_state_dict=None,
    state_dict=None,
    min_replica_size=PODS - 1,
    timeout=_TIMEOUT,
    rank=0,
    world_size=1,
    store_addr=socket.gethostname(),
    store_port=store.port,
    replica_id=f"replica{replica}",
)
model, optimizer, loader = work.build(lambda module: module, num_replicas=PODS, rank=int(replica) % PODS)
manager.register_state_dict_fn("model", model.load_state_dict, model.state_dict)
manager.register_state_dict_fn("optimizer", optimizer.load_state_dict, optimizer.state_dict)
committing, resumed = Averaging(manager, optimizer), None

for (tokens,) in work.for_ever(loader):
    before = manager.current_step()
    work.learn(model, committing, tokens)
    if (step := manager.current_step()) > before:
        resumed = step - 1 if resumed is None else resumed
        # torchft trains on without a replica that hangs, but would never restart it.
        signal.setitimer(signal.ITIMER_REAL, _TIMEOUT.total_seconds())
        end_step(step - 1, resumed, min(1.0, manager.num_participants() / PODS))
        signal.setitimer(signal.ITIMER_REAL, 0)
