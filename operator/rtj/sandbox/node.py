"""One node: runs containerd, the kubelet and kube-proxy, and carries out the faults that act inside the node.

    python -m rtj.sandbox.node NAME BOOT_ID

The control plane's process starts it in new namespaces at each power-on. Only the node's disk survives a power-off.
`Faults` calls it through `rpc` to signal containers without the kubelet, to hold the GPUs, or to slow the node down.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from pathlib import Path

from rtj.sandbox import namespaces, network, rpc, settings
from rtj.sandbox.api import Api
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.images import PAUSE_IMAGE
from rtj.sandbox.layout import (
    API_PORT,
    CONTROL_PLANE_ADDRESS,
    GPU_RESOURCE,
    INNER_KUBECONFIG,
    INNER_STATE,
    ClusterConfig,
    Machine,
)
from rtj.sandbox.processes import Daemons, run, wait_until
from rtj.sandbox.settings import CONTAINERD_SOCKET, STATIC_PODS

_TASKS = CONTAINERD_SOCKET.with_name("io.containerd.runtime.v2.task") / "k8s.io"

_GPU_HOLDER_MANIFEST = STATIC_PODS / "gpu-holder.json"
_GPU_HOLDER_TIMEOUT_SECONDS = 60

_THROTTLE_PERIOD_SECONDS = 0.02
_PERIODS_PER_SCAN = 10

_ON_DISK = ("var/lib/cni", "var/lib/containerd", "var/lib/kubelet", "var/log")


def stop_containers(mains: Sequence[str], sidecars: Sequence[str], grace: float) -> None:
    """Send SIGTERM to the main containers, and kill all containers once those have ended or `grace` seconds pass."""
    deadline = time.monotonic() + grace
    if grace:
        _signal_containers(mains, signal.SIGTERM)
    while time.monotonic() < deadline and any(map(_container_pid, mains)):
        time.sleep(0.05)
    # Sidecars first, so that none can report the end of a main container.
    _signal_containers([*sidecars, *mains], signal.SIGKILL)


def kill_container(container: str, number: int = signal.SIGKILL) -> None:
    _require_running(container)
    _signal_containers([container], signal.Signals(number))


def kill_for_memory(container: str) -> None:
    """Imitate an OOM kill, which needs cgroups: publish the event that the shim would send, and kill the container."""
    _require_running(container)
    event = _protobuf_field(1, b"containerd.events.TaskOOM") + _protobuf_field(
        2, _protobuf_field(1, container.encode())
    )
    publish = ["containerd", f"--address={CONTAINERD_SOCKET}", "publish", "--namespace=k8s.io", "--topic=/tasks/oom"]
    result = subprocess.run(publish, input=event, capture_output=True, check=False)
    if result.returncode:
        raise SandboxError(f"containerd failed: {result.stderr.decode(errors='replace').strip()}")
    _signal_containers([container], signal.SIGKILL)


def _require_running(container: str) -> None:
    """Raise if the container has ended. The pod's status, which the caller read, may lag behind."""
    if _container_pid(container) is None:
        raise SandboxError("The container has ended already.")


def _protobuf_field(number: int, value: bytes) -> bytes:
    """Encode a length-delimited protobuf field of fewer than 128 bytes."""
    return bytes([number << 3 | 2, len(value)]) + value


def _container_pid(container: str) -> int | None:
    try:
        pid = int((_TASKS / container / "init.pid").read_text())
    except FileNotFoundError:
        return None
    return pid if Path(f"/proc/{pid}").exists() else None


def _signal_containers(containers: Sequence[str], number: signal.Signals) -> None:
    for pid in filter(None, map(_container_pid, containers)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def hold_gpus(gpus: int) -> None:
    """Start a static pod that takes the node's GPUs, and that the scheduler can't see."""
    if not _GPU_HOLDER_MANIFEST.exists():
        container = {"name": "gpu-holder", "image": PAUSE_IMAGE, "resources": {"limits": {GPU_RESOURCE: gpus}}}
        # The namespace does not exist, so the kubelet can't create a mirror pod for the scheduler to see.
        metadata = {"name": "gpu-holder", "namespace": "rtj-sandbox-nowhere", "uid": str(uuid.uuid4())}
        spec = {"containers": [container], "hostNetwork": True, "terminationGracePeriodSeconds": 1}
        draft = STATIC_PODS / ".draft"
        draft.write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
        draft.rename(_GPU_HOLDER_MANIFEST)
    wait_until(_gpu_holder_folder().exists, _GPU_HOLDER_TIMEOUT_SECONDS, "the kubelet to give its GPUs away")


def release_gpus() -> None:
    if _GPU_HOLDER_MANIFEST.exists():
        folder = _gpu_holder_folder()
        _GPU_HOLDER_MANIFEST.unlink()
        wait_until(lambda: not folder.exists(), _GPU_HOLDER_TIMEOUT_SECONDS, "the kubelet to take its GPUs back")


def _gpu_holder_folder() -> Path:
    """Return the kubelet's folder for that pod. It exists from the pod's admission until its resources are free."""
    return Path("/var/lib/kubelet/pods", json.loads(_GPU_HOLDER_MANIFEST.read_text())["metadata"]["uid"])


class Throttle:
    """Slows a node down without cgroups, by stopping and continuing its containers' processes every 20 ms."""

    def __init__(self) -> None:
        self._released = threading.Event()
        self._thread: threading.Thread | None = None

    def set_speed(self, speed: float) -> None:
        """Let containers run for this share of the time. 1 leaves them alone."""
        if self._thread:
            self._released.set()
            self._thread.join()
            self._released.clear()
            self._thread = None
        if speed < 1:
            self._thread = threading.Thread(target=self._cycle, args=(speed,), daemon=True)
            self._thread.start()

    def _cycle(self, speed: float) -> None:
        while not self._released.is_set():
            pids = _container_processes()
            for _ in range(_PERIODS_PER_SCAN):
                _signal_processes(pids, signal.SIGSTOP)
                time.sleep(_THROTTLE_PERIOD_SECONDS * (1 - speed))
                _signal_processes(pids, signal.SIGCONT)
                time.sleep(_THROTTLE_PERIOD_SECONDS * speed)


def is_container_process(status: str) -> bool:
    """Return whether a /proc/PID/status is that of a process in a container, other than the pause container.

    Such a process has a second pid, in its container's namespace.
    """
    fields = dict(line.split(":", 1) for line in status.splitlines() if ":" in line)
    return len(fields["NSpid"].split()) > 1 and fields["Name"].strip() != "pause"


def _container_processes() -> list[int]:
    pids = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if is_container_process(Path("/proc", pid, "status").read_text(errors="replace")):
                pids.append(int(pid))
    return pids


def _signal_processes(pids: Iterable[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _prepare(machine: Machine, boot_id: str) -> None:
    """Set up the node's hostname, network and mounts."""
    socket.sethostname(machine.name)
    network.configure_node(machine)
    namespaces.mount_tmpfs(Path("/run"))
    for name in _ON_DISK:
        (INNER_STATE.disk(machine) / name).mkdir(parents=True, exist_ok=True)
        namespaces.bind(INNER_STATE.disk(machine) / name, Path("/", name))
    # All nodes share the host's kernel and its boot id, but Kubernetes must see a new id after each power-on.
    namespaces.bind(_write("/run/boot_id", boot_id), Path("/proc/sys/kernel/random/boot_id"))
    namespaces.share_mounts()
    settings.STATIC_PODS.mkdir()
    settings.CNI_FOLDER.mkdir()
    _write(settings.CNI_FOLDER / "pods.conflist", json.dumps(settings.pod_network(machine)))


def _write(path: str | Path, text: str) -> Path:
    Path(path).write_text(text)
    return Path(path)


def _import_new_images(machine: Machine) -> None:
    for archive in sorted(INNER_STATE.images.glob("*.tar")):
        marker = INNER_STATE.disk(machine) / f"imported-{archive.stem}"
        if not marker.exists():
            run("ctr", "--namespace=k8s.io", "images", "import", archive)
            marker.touch()


def _undo_faults(daemons: Daemons) -> None:
    daemons.send_signal("kubelet", signal.SIGCONT)
    network.unblock_traffic()
    release_gpus()


def main(name: str, boot_id: str) -> None:
    namespaces.refuse_host_root()
    config, daemons = ClusterConfig.read(INNER_STATE.config), Daemons(log_prefix=f"{name}-")
    machine = config.machine(name)
    _prepare(machine, boot_id)
    daemons.start("containerd", "--config", _write("/run/containerd.toml", settings.CONTAINERD))
    daemons.wait_for(settings.CONTAINERD_SOCKET.exists, "containerd")
    _import_new_images(machine)
    rpc.serve(
        INNER_STATE.node_socket(machine),
        {
            "import_new_images": lambda: _import_new_images(machine),
            "set_speed": Throttle().set_speed,
            "block_traffic": network.block_traffic,
            "hold_gpus": hold_gpus,
            "freeze_kubelet": lambda: daemons.send_signal("kubelet", signal.SIGSTOP),
            "stop_containers": stop_containers,
            "kill_container": kill_container,
            "kill_for_memory": kill_for_memory,
            "undo_faults": lambda: _undo_faults(daemons),
        },
    )
    # A kubelet that starts before the API server backs off for seconds.
    daemons.wait_for(
        Api(CONTROL_PLANE_ADDRESS, API_PORT, INNER_STATE.pki / "ca.crt", config.token).is_ready, "the API server"
    )
    kubelet_config = _write("/run/kubelet.json", json.dumps(settings.kubelet(machine)))
    daemons.start("kubelet", "--config", kubelet_config, "--kubeconfig", INNER_KUBECONFIG, "--node-ip", machine.address)
    daemons.start("kube-proxy", "--config", _write("/run/kube-proxy.json", json.dumps(settings.KUBE_PROXY)))
    daemons.raise_on_first_exit()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except SandboxError as error:
        sys.exit(str(error))
