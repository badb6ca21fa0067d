"""Snapshots: recent state in shared memory, so that a fault costs a step or two instead of a checkpoint interval.

A rank's *shard* of a snapshot is what only that rank holds, plus its share of what all ranks hold alike.

- `planning` gives each rank its share and a peer on another node, and chooses the snapshot to resume from.
- `shards` lays a rank's state out as bytes.
- `writer` copies the shard to a slot in shared memory, which outlives the rank.
- `replication` sends a *replica* of it to the peer.
- `collectives` detects a `state_dict` that has failed between its collective calls.
- `reader` has the next attempt's ranks assemble a whole snapshot from whatever their pods hold.
- `flush` runs in the supervisor, and writes a pod's shards to checkpoint storage before the pod goes.

The slots' layout and memory budget, which ranks share with the supervisor, are in `protocol.snapshot_slots` and
`protocol.snapshot_memory`.
"""
