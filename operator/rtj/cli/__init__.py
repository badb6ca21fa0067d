"""The `rtj` command, also installed as `kubectl-rtj`.

`main` is the entry point, and `commands` declares each command's options and help. A command's work is in the module of
its name; `actions` has checkpoint, restart, suspend and resume, and `shipped` has files and demo. The other modules
serve those: `options`, `output`, `inputs`, `jobs`, `pod_logs` and `installation`.
"""
