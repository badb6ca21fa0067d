"""What a job does while its pods can't start.

`reasons` works out which pods it lacks and why. `waiting` shows that in the Waiting condition, and releases the pods
that stand idle meanwhile.
"""
