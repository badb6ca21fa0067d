"""The code that runs in the user's own Python processes, and not in the supervisor. It may import torch and telemetry.

Every Python process in the trainer container runs `pythonpath/sitecustomize.py`, and so `startup.py`, which installs:

    torchrun.py         hands a call of torchrun to the supervisor
    process_groups.py   lets a rank form process groups around the supervisor's store
    build_locks.py      removes the lock that a killed build of a torch extension has left

Warm starts are the work of `fork_server.py`. It imports the libraries once (`preload.py`), and forks a rank
(`forked_rank.py`) or a store (`store.py`) on request. `import_guard.py` notices a script that must not be forked.
"""
