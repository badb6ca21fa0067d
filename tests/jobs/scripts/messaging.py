"""An MPI program with no torch. On SIGTERM only rank 0 saves, and takes longer than mpirun would let it."""

import os
import signal
import sys
import time
from pathlib import Path

from mpi4py import MPI
from steering import ATTEMPT, RANK, log_event, run_instruction

world, signals, saved = MPI.COMM_WORLD, [], Path("saved")
signal.signal(signal.SIGTERM, lambda number, frame: signals.append(number))
step = int(saved.read_text()) if saved.exists() else 0
log_event("start", size=world.size, host=os.uname().nodename, secret=os.environ.get("PASSED"), arguments=sys.argv[1:])
while not world.bcast(os.path.exists("finish")):
    run_instruction(globals())
    if world.allreduce(len(signals)):
        # Without MPI_Finalize, a rank that exits may take with it a result that it was passing on.
        Path(f"stopping-{ATTEMPT}-{RANK}").touch()
        while len(list(Path().glob(f"stopping-{ATTEMPT}-*"))) < world.size:
            world.iprobe()
        if RANK == 0:
            time.sleep(3)
            saved.write_text(str(step))
        os._exit(3)
    step += 1
    log_event("step", step=step)
    time.sleep(0.05)
