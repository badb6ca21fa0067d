"""A real multi-node Kubernetes cluster on one Linux machine, without Docker or privileges.

The modules are arranged by the process that runs them:

- `sandbox` and `faults` run in the caller's process. They reach the cluster through its API server and through `rpc`.
- `launch` is a short-lived process that creates the user namespace and starts `control_plane` in it.
- `control_plane` runs etcd, the API server, the controllers and the network, and starts one `node` process per node.
- `node` runs containerd, the kubelet and kube-proxy, in a further set of namespaces.
- `sharing` is the only process that stays on the host. It makes files in the shared folder writable for pods.

The last four are started with `python -m`, so nothing that this package imports may import them.
"""

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import WORKSPACE_IMAGE
from rtj.sandbox.sandbox import Sandbox

__all__ = ["WORKSPACE_IMAGE", "Sandbox", "SandboxError"]
