apiVersion: v2
name: rtj
description: Keeps distributed PyTorch training running through crashes and preemptions
type: application
version: 0.1.0
appVersion: "0.1.0"
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
