"""`rtj doctor`: checks the installation and, with `-f`, whether a manifest's jobs would run.

`cluster.run_checks` is the entry point, and `job.JobChecker` checks each job. Those two fetch from the cluster, and
send only reads and dry runs. The `check_*` functions are pure, and turn what was fetched into `results`.
"""
