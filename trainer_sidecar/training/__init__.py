"""What runs in each rank of a script that uses `Training` or a framework's callback.

Start at `session`, the engine that resumes, counts steps, snapshots, saves and stops. `adapter` is its interface to a
training loop. `loop` and `loop_adapter` are the plain loop, and `trainer_sidecar.integrations` has the frameworks.
`data`, `state`, `rng` and `ddp` hold what it takes for a resumed run to be exact.
"""
