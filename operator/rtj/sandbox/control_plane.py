"""The sandbox's main process: runs the Kubernetes control plane and the network, and powers nodes on and off.

    python -m rtj.sandbox.control_plane FD

`launch` starts it inside the sandbox's namespaces, with the host's listening socket for the API server as FD. It exits
when one of its daemons does, and the kernel then ends every other process of the sandbox.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

from rtj.sandbox import images, namespaces, network, rpc, settings
from rtj.sandbox.api import Api
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import (
    API_PORT,
    CONTROL_PLANE_ADDRESS,
    INNER_KUBECONFIG,
    INNER_PROGRAMS,
    INNER_RUNC_WRAPPER,
    INNER_STATE,
    ClusterConfig,
    Machine,
)
from rtj.sandbox.network import start_relay
from rtj.sandbox.processes import Daemons, last_log_line, spawn


class NodeProcesses:
    """Starts and kills the `rtj.sandbox.node` process of each machine."""

    def __init__(self) -> None:
        self._running: dict[Machine, subprocess.Popen[bytes]] = {}
        self._boot_ids: dict[Machine, str] = {}

    def is_on(self, machine: Machine) -> bool:
        return machine in self._running and self._running[machine].poll() is None

    def power_on(self, machine: Machine) -> None:
        if self.is_on(machine):
            return
        self._boot_ids[machine] = str(uuid.uuid4())
        self._running[machine] = spawn(
            *("nsenter", f"--net={network.create_namespace(machine)}"),
            *("unshare", "--mount", "--pid", "--uts", "--ipc", "--fork", "--kill-child", "--mount-proc"),
            *("catatonit", "--", sys.executable, "-m", "rtj.sandbox.node", machine.name, self._boot_ids[machine]),
            log=INNER_STATE.log(machine.name),
        )

    def power_off(self, machine: Machine) -> None:
        # Disconnect first, so that peers get no FIN or RST, as when a real machine loses power.
        network.disconnect(machine)
        if self.is_on(machine):
            unshare = self._running.pop(machine)
            # Kill the node's PID 1 rather than unshare, which then exits only when the whole node is gone.
            os.kill(_child_of(unshare.pid) or unshare.pid, signal.SIGKILL)
            unshare.wait()

    def boot_id(self, machine: Machine) -> str:
        """Return the id that the node's kubelet will report, or raise with the reason why the node is down."""
        if not self.is_on(machine):
            raise SandboxError(f"Node {machine.name} is down: {last_log_line(INNER_STATE.log(machine.name))}")
        return self._boot_ids[machine]


def _child_of(parent: int) -> int | None:
    for status in Path("/proc").glob("[0-9]*/status"):
        try:
            if f"\nPPid:\t{parent}\n" in status.read_text(errors="replace"):
                return int(status.parent.name)
        except OSError:
            continue
    return None


def _write_common_files(config: ClusterConfig) -> None:
    """Write what all nodes use: the kubeconfig, the runc wrapper, and the pause and workspace images."""
    server = f"https://{CONTROL_PLANE_ADDRESS}:{API_PORT}"
    INNER_KUBECONFIG.write_text(json.dumps(settings.kubeconfig(server, INNER_STATE.pki / "ca.crt", config.token)))
    runc = str(INNER_PROGRAMS / "conda/bin/runc")
    INNER_RUNC_WRAPPER.write_text(images.runc_wrapper(runc, images.system_paths(), config.python_folders))
    INNER_RUNC_WRAPPER.chmod(0o755)
    architecture = images.ARCHITECTURES[os.uname().machine]
    pause = images.pause_image((INNER_PROGRAMS / "debian/usr/bin/catatonit").read_bytes(), architecture)
    python_bin = os.path.dirname(sys.executable)
    python = images.workspace_image(
        python_bin, images.python_path(), images.usr_links() | images.example_links(), architecture
    )
    (INNER_STATE.images / "0-pause.tar").write_bytes(pause)
    (INNER_STATE.images / "0-workspace.tar").write_bytes(python)


def main(listener: socket.socket) -> None:
    namespaces.refuse_host_root()
    config, daemons, nodes = ClusterConfig.read(INNER_STATE.config), Daemons(), NodeProcesses()
    _write_common_files(config)
    network.create_bridge(config.machines)
    daemons.start(*settings.ETCD)
    daemons.start(*settings.API_SERVER)
    for machine in config.machines:
        nodes.power_on(machine)
    rpc.serve(
        INNER_STATE.control_plane_socket,
        {
            "is_on": lambda name: nodes.is_on(config.machine(name)),
            "boot_id": lambda name: nodes.boot_id(config.machine(name)),
            "power_on": lambda name: nodes.power_on(config.machine(name)),
            "power_off": lambda name: nodes.power_off(config.machine(name)),
            "connect": lambda name: network.connect(config.machine(name)),
            "disconnect": lambda name: network.disconnect(config.machine(name)),
            "freeze": lambda program: daemons.send_signal(program, signal.SIGSTOP),
            "restart_api_server": lambda down_for: daemons.restart(settings.API_SERVER, down_for),
        },
    )
    start_relay(listener, (CONTROL_PLANE_ADDRESS, API_PORT))
    daemons.wait_for(
        Api(CONTROL_PLANE_ADDRESS, API_PORT, INNER_STATE.pki / "ca.crt", config.token).is_ready, "the API server"
    )
    daemons.start(*settings.CONTROLLER_MANAGER)
    daemons.start(*settings.SCHEDULER)
    Path("/run/Corefile").write_text(settings.COREFILE)
    daemons.start("coredns", "-conf", "/run/Corefile")
    daemons.raise_on_first_exit()


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])))
    except SandboxError as error:
        sys.exit(str(error))
