"""The soak test: an hour of seeded faults over several jobs, whose results are then checked. Start at `soak.py`."""
