"""What the operator does about a job, as pure functions: no I/O and no clock. Start at `decide.py`.

Each layer imports only those below it:

1. `decide`, and `injected` for pods that another controller runs.
2. `attempt`, the state machine, and `desired_state`.
3. The packages `stragglers` and `scheduling`.
4. One module for each policy, such as `failure_policy`, `preemption`, `hangs` and `elastic`.
5. `observed_state` (the input), `decision` (the output) and `assessment`.

A function that takes the `decision` may also emit events and requeue the job. One that is named `wait_for_...` returns
True, and requeues, for as long as the caller has to wait.
"""
