"""A real multi-node Kubernetes on one Linux machine, with no Docker and no privilege.

`Sandbox` runs in the caller's process. It starts `launch`, which makes the namespaces and leaves `hub` running in them.
The hub runs the control plane and the network, and one `node` process for each machine. Only `sharing` stays on
the host.
"""

from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import WORKSPACE_IMAGE
from rtj.sandbox.sandbox import Sandbox

__all__ = ["WORKSPACE_IMAGE", "Sandbox", "SandboxError"]
