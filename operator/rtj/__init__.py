"""A Kubernetes operator that keeps distributed PyTorch training running."""
