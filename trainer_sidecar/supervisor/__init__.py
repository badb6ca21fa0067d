"""PID 1 of the trainer container: starts and stops ranks in place, as the operator orders. Standard library only."""
