"""Recent state in memory, so that a fault costs a step or two.

A rank's *piece* of a step is what only it holds, and its share of what all ranks hold. `keeper` copies the piece to a
`slots` file, which outlives the rank, and `ring` sends it on to a rank on another node. After a restart, `recalling`
has the new ranks put a whole step together from whatever their pods hold. `room` says how much memory they may
hold, and the supervisor has `freeing` give it back when the job needs it. A pod that goes while its snapshot is newer
than the checkpoint leaves it `stored` on the checkpoint volume.
"""
