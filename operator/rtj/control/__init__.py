"""The operator process, and all of its I/O. Start at `replica`, which wires the parts together, and then `reconciler`.

API server -> kopf_watch -> cache ---+
                                     +-> work_queue -> reconciler -> status, pod_writer, events, history_writer
sidecars <-> sidecar_server ---------+
"""
