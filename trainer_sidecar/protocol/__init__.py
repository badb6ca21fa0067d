"""The messages, paths and variables that the parts of rtj share. The operator imports nothing else of the pod's code.

    operator <-- pod.py --> sidecar <-- pod.py --> supervisor <-- rank.py --> rank

`wire.py` turns messages into lines of JSON, and says what must stay compatible between releases. `heartbeat.py`,
`timings.py` and `profiling.py` hold parts of the messages of `pod.py`. `constants.py` names paths and variables. The
remaining modules describe the files that a rank and its supervisor share, and the markers in a pod's log.
"""
