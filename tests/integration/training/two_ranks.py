"""Runs `launched.py` on two ranks, with the store in rank 0, once for each argument, and prints their exit codes.

The ranks are forked to import torch only once. Unlike multiprocessing's children, they shut Python down in full.
"""

import gc
import os
import runpy
import socket
import sys
from pathlib import Path

import trainer_sidecar.training.loop  # noqa: F401

gc.freeze()
for arguments in sys.argv[1:]:
    holder = socket.socket()  # bound and not listening, so rank 0 can take the port, and no other test is given it
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    os.environ.update(WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(holder.getsockname()[1]))
    ranks = []
    for rank in "01":
        ranks.append(os.fork())
        if not ranks[-1]:
            os.environ["RANK"] = rank
            sys.argv[1:] = arguments.split()
            left_alive = runpy.run_path(str(Path(__file__).with_name("launched.py")), run_name="__main__")
            sys.exit()
    print(f"{arguments}: exit codes", [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in ranks], flush=True)
