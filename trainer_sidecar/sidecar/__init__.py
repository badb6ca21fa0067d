"""The sidecar: brings rtj's code into the pod, and speaks for the pod to the operator. It runs in rtj's own image."""
