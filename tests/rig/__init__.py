"""A job without Kubernetes: the real `decide()` drives real supervisors and ranks, as local processes.

`Rig` stands in for the operator's I/O and the scheduler, and `Node` for a kubelet and a sidecar. They hold no policy.
"""
