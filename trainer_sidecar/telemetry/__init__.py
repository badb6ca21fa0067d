"""Runs in each rank: counts and times steps, gathers evidence about stalls, and captures profiles.

It works in scripts that know nothing of rtj, through torch's hooks and the patches in `patches.py`. The results go to
the supervisor through one mapped file (`protocol/telemetry_file.py`). Start at `rank.py`.
"""
