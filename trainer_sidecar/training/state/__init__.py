"""Makes the `state` of a `Training` resume exactly, or refuses the run at its start.

Start at `tracked.TrackedState`, which calls the other modules as loops begin and end, after each step and before each
save. `finite` stands apart: the session uses it for every adapter.
"""
