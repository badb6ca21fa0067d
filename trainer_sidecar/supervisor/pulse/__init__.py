"""Turns the ranks' own signs of life, and what /proc shows of them, into the pod's `Pulse`. Start at `monitor.py`."""
