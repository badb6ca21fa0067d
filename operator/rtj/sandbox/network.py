"""The sandbox's network: a switch in the hub, a cable to each node, and no way out."""

from collections.abc import Iterable
from pathlib import Path

from rtj.sandbox.commands import run
from rtj.sandbox.layout import HUB_ADDRESS, HUB_MAC, Machine

_SWITCH = "switch"
_CUTS = "ip cuts"


def create_switch(machines: Iterable[Machine]) -> None:
    _become_router()
    _ip(f"link add {_SWITCH} address {HUB_MAC} up type bridge", f"address add {HUB_ADDRESS}/24 dev {_SWITCH}")
    for machine in machines:
        _ip(_neighbour(machine.address, machine.mac, _SWITCH), f"route add {machine.pod_range} via {machine.address}")


def create_namespace(machine: Machine) -> Path:
    """Make a new network namespace for the machine, with its cable plugged in."""
    name = machine.name
    path = Path("/run/netns", name)
    if path.exists():
        _ip(f"link delete {name}", f"netns delete {name}")
    _ip(f"netns add {name}", f"link add {name} up type veth peer name eth0 address {machine.mac} netns {name}")
    plug(machine)
    return path


def configure_node(machine: Machine) -> None:
    """Run inside the machine's namespace."""
    _become_router()
    _ip(
        f"address add {machine.address}/24 dev eth0",
        "link set eth0 up",
        _neighbour(HUB_ADDRESS, HUB_MAC, "eth0"),
        f"route add default via {HUB_ADDRESS}",
    )


def plug(machine: Machine) -> bool:
    """Return whether the cable was out."""
    was_out = machine.name not in run("ip", "-brief", "link", "show", "master", _SWITCH).replace("@", " ").split()
    _ip(f"link set {machine.name} master {_SWITCH}")
    return was_out


def unplug(machine: Machine) -> None:
    _ip(f"link set {machine.name} nomaster")


def cut(here: str, there: str) -> None:
    """Run on a node: drop all that it would forward between two addresses or ranges."""
    _nft(
        f"add table {_CUTS}",
        f"add chain {_CUTS} forward {{ type filter hook forward priority 0; }}",
        f"add rule {_CUTS} forward ip saddr {here} ip daddr {there} drop",
        f"add rule {_CUTS} forward ip saddr {there} ip daddr {here} drop",
    )


def mend_cuts() -> None:
    # Deleting a table that does not exist is an error.
    _nft(f"add table {_CUTS}", f"delete table {_CUTS}")


def _neighbour(address: str, mac: str, device: str) -> str:
    # A failed ARP lookup would tell peers at once that a node is gone. In a cloud they meet only silence.
    return f"neighbour add {address} lladdr {mac} dev {device} nud permanent"


def _become_router() -> None:
    """These settings belong to the current network namespace, not to the host."""
    _ip("link set lo up")
    for setting, value in (("ip_forward", 1), ("conf/all/send_redirects", 0), ("conf/default/send_redirects", 0)):
        Path("/proc/sys/net/ipv4", setting).write_text(str(value))


def _nft(*commands: str) -> None:
    run("nft", "; ".join(commands))


def _ip(*commands: str) -> None:
    run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")
