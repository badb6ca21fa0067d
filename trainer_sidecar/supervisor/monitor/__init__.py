"""Turns what the ranks publish, and what /proc shows of them, into the pod's report. Start at `heartbeat.py`."""
