"""The sidecar: the pod's one container that runs rtj's own image, and the only one with credentials for the operator.

It copies rtj's code into the pod (`install.py`), and then relays messages between the supervisor and the operator
(`relay.py`). To the pod's report it adds which peers don't answer (`peer_probe.py`) and the cloud's preemption notices
(`cloud.py`). Training goes on without it.
"""
