"""Access to the Kubernetes API, with no knowledge of training.

There are three clients, one for each kind of process: `async_client` for the operator, `sync_client` for the `rtj`
command, and `rtj.sandbox.api`, which must import quickly. They differ only in transport, and share `protocol` and
`errors`. All exchange plain JSON, since the official client's models cost several times as much for each pod.
"""
