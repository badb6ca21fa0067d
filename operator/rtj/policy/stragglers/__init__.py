"""Finds ranks that stay slow, decides whether the node or the work is the cause, and moves the job off a slow node.

Analysis runs outside the reconcile, and keeps its history in memory, so a new leader has to learn it again. `scorer`
collects the pods' timings into rounds and turns each round into an `rtj.policy.assessment.Assessment`. For that it
calls `detector`, which asks `history` whether a slowdown lasts and `causes` whether the workload explains it.

Each reconcile then acts on the newest assessment, and keeps all that it knows in the job's status. `mitigation` plans
and carries out a move, `verification` checks that it helped, and `reporting` writes scores, incidents and strikes.
"""
