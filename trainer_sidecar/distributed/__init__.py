"""What the ranks of one attempt do together, apart from the training's own collectives.

`membership` holds all of it, and can be closed and built again within a process. `control_group` gathers and
broadcasts small messages at points that every rank reaches. `consensus` finds such a point while ranks are training.
`safe_pickle` encodes the messages.
"""
