"""The sandbox's network: a bridge in the control plane's namespace, a veth pair to each node, and no route out.

The host reaches only the API server, through a relay. A socket stays in the network namespace in which it was created.
So the control plane's process accepts connections on a loopback socket that `up` opened on the host, and connects to
the API server from inside.
"""

import contextlib
import socket
import threading
from collections.abc import Iterable
from pathlib import Path

from rtj.sandbox.layout import CONTROL_PLANE_ADDRESS, CONTROL_PLANE_MAC, Machine
from rtj.sandbox.processes import run

_BRIDGE = "switch"
_NFT_TABLE = "ip cuts"


def create_bridge(machines: Iterable[Machine]) -> None:
    """Create the bridge, and a route to each machine's pods. Call it in the control plane's namespace."""
    _become_router()
    _ip(
        f"link add {_BRIDGE} address {CONTROL_PLANE_MAC} up type bridge",
        f"address add {CONTROL_PLANE_ADDRESS}/24 dev {_BRIDGE}",
    )
    for machine in machines:
        _ip(_neighbour(machine.address, machine.mac, _BRIDGE), f"route add {machine.pod_range} via {machine.address}")


def create_namespace(machine: Machine) -> Path:
    """Create a new network namespace for the machine, connected to the bridge, and return its path."""
    name = machine.name
    path = Path("/run/netns", name)
    if path.exists():
        _ip(f"link delete {name}", f"netns delete {name}")
    _ip(f"netns add {name}", f"link add {name} up type veth peer name eth0 address {machine.mac} netns {name}")
    connect(machine)
    return path


def configure_node(machine: Machine) -> None:
    """Set the machine's address and default route. Call it inside the machine's namespace."""
    _become_router()
    _ip(
        f"address add {machine.address}/24 dev eth0",
        "link set eth0 up",
        _neighbour(CONTROL_PLANE_ADDRESS, CONTROL_PLANE_MAC, "eth0"),
        f"route add default via {CONTROL_PLANE_ADDRESS}",
    )


def connect(machine: Machine) -> bool:
    """Attach the machine to the bridge. Return whether it was disconnected."""
    was_disconnected = (
        machine.name not in run("ip", "-brief", "link", "show", "master", _BRIDGE).replace("@", " ").split()
    )
    _ip(f"link set {machine.name} master {_BRIDGE}")
    return was_disconnected


def disconnect(machine: Machine) -> None:
    _ip(f"link set {machine.name} nomaster")


def block_traffic(here: str, there: str) -> None:
    """Drop all that this node would forward between two addresses or ranges. Call it in the node's namespace."""
    _nft(
        f"add table {_NFT_TABLE}",
        f"add chain {_NFT_TABLE} forward {{ type filter hook forward priority 0; }}",
        f"add rule {_NFT_TABLE} forward ip saddr {here} ip daddr {there} drop",
        f"add rule {_NFT_TABLE} forward ip saddr {there} ip daddr {here} drop",
    )


def unblock_traffic() -> None:
    # Deleting a table that does not exist is an error.
    _nft(f"add table {_NFT_TABLE}", f"delete table {_NFT_TABLE}")


def _neighbour(address: str, mac: str, device: str) -> str:
    # A failed ARP lookup would tell peers at once that a node is gone. In a cloud their packets just go unanswered.
    return f"neighbour add {address} lladdr {mac} dev {device} nud permanent"


def _become_router() -> None:
    """Turn on forwarding. These sysctls belong to the current network namespace, not to the host."""
    _ip("link set lo up")
    for setting, value in (("ip_forward", 1), ("conf/all/send_redirects", 0), ("conf/default/send_redirects", 0)):
        Path("/proc/sys/net/ipv4", setting).write_text(str(value))


def _nft(*commands: str) -> None:
    run("nft", "; ".join(commands))


def _ip(*commands: str) -> None:
    run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")


def start_relay(listener: socket.socket, target: tuple[str, int]) -> None:
    """Forward every connection to `listener` to `target`, in background threads."""

    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=_relay, args=(listener.accept()[0], target), daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()


def _relay(client: socket.socket, target: tuple[str, int]) -> None:
    with contextlib.suppress(OSError), client, socket.create_connection(target) as server:
        for side in (client, server):
            side.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
        replies.start()
        _copy(client, server)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while chunk := source.recv(65536):
            sink.sendall(chunk)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
