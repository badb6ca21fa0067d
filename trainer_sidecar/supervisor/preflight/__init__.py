"""The checks of a pod's GPUs before its first ranks, and after a fault. Start at `gate.py`.

`cuda_probe.py` and `nvrx_check.py` run in processes of their own: a driver may hang or crash whoever calls it.
"""
