"""Describes a job in plain words, for the terminal and as an HTML page. Nothing here contacts the cluster.

The input is a `job_view.JobView`. `job_state`, `job_facts` and `incidents` describe what it holds. `status_text` lays
that out for `rtj status`, `html` for `rtj report`, and `log_filter` for `rtj logs`.
"""
