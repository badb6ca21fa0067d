"""Pure views of the objects that rtj reads from a cluster: jobs, pods and nodes.

To teach rtj a new taint, label, condition or event, add a row to `signals.yaml`. To teach it a new error message of a
rank, add one to `errorPatterns.yaml`.
"""
