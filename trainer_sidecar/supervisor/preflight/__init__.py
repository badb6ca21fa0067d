"""The checks of a pod's GPUs before its first ranks start, and again after a fault. Start at `gate.py`.

`cuda_check.py` and `nvrx_check.py` run in processes of their own, since a driver may hang or crash whoever calls it.
`verdicts.py` says what their findings mean.
"""
