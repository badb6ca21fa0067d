"""The operator process: watches, the work queue, API writes, the sidecar hub and the webhook."""
