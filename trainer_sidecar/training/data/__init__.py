"""The script's data, resumable from any batch with the same order and the same random draws.

Start at `loader.ResumableLoader`. `sampling` holds the position and skips to it, `workers` restores DataLoader workers,
`introspection` finds the samplers, datasets and generators inside the data, and `micro_batches` serves
`Training.steps`.
"""
