"""The `rtj` command, also installed as `kubectl-rtj`."""
