"""The supervisor: PID 1 of the trainer container, which starts and stops ranks in place as the operator asks.

It runs under the Python of the user's image, so it imports only the standard library. Start at `supervisor.py`.

    main.py              chooses `Supervisor`, or `InjectedSupervisor` for a pod of another controller
    base.py              what those two share: the sockets to the ranks and to the sidecar
    attempt.py           one attempt: its environment, its `store.py`, its outcome and its report
    worker_group.py      the rank processes, which are not tied to an attempt
    launchers/           turn the user's command into ranks, which `spawner.py` forks or starts cold
    preflight/           checks the GPUs before ranks start
    monitor/             reads the ranks' heartbeats, progress and timings
    bootstrap/           runs in the user's own Python processes, and not in the supervisor
"""
