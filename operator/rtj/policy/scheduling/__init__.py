"""A job whose pods can't start.

`shortages` says which pods it lacks, and `reasons` why, with `room` counting the nodes. `condition` tells the user, and
`release` gives back the pods that stand idle meanwhile.
"""
