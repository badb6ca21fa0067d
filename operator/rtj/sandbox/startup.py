"""From a prepared folder to a cluster that can run pods."""

import socket
import subprocess
import sys

from rtj.sandbox import process, settings
from rtj.sandbox.commands import last_lines, run
from rtj.sandbox.daemons import last_words
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.layout import SandboxFolder
from rtj.sandbox.link import Link

_DEFAULT_NAMESPACE = "/api/v1/namespaces/default"


def launch_hub(folder: SandboxFolder, listener: socket.socket) -> None:
    command = [sys.executable, "-P", "-m", "rtj.sandbox.launch", "start", str(folder.path), str(listener.fileno())]
    launcher = subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )
    try:
        complaint = launcher.communicate()[1]
    finally:
        # Also on Ctrl-C: only a launcher that has finished has recorded the process to kill.
        launcher.wait()
    if launcher.returncode:
        raise SandboxError(f"The sandbox did not start: {last_lines(complaint)}")


def share_files(folder: SandboxFolder) -> None:
    if hub := process.live_pid(folder.process_record):
        run(sys.executable, "-P", "-m", "rtj.sandbox.sharing", folder.shared, str(hub))


def wait_for_api_server(folder: SandboxFolder, link: Link, failure: str) -> None:
    def is_ready() -> bool:
        if process.live_pid(folder.process_record) is None:
            raise SandboxError(f"{failure}: {last_words(folder.state.log('hub'))}")
        return link.api.is_ready() and link.api.get(_DEFAULT_NAMESPACE) is not None

    link.wait_for(is_ready, "the API server")


def furnish(link: Link) -> None:
    """Create the shared claim, and wait for all that a first pod needs."""
    api = link.api
    api.create("/api/v1/persistentvolumes", settings.SHARED_VOLUME)
    api.create(f"{_DEFAULT_NAMESPACE}/persistentvolumeclaims", settings.SHARED_CLAIM)
    for machine in link.plan.machines:
        link.bring_into_service(machine.name)
    link.wait_for(lambda: api.get(f"{_DEFAULT_NAMESPACE}/serviceaccounts/default"), "the default service account")
    link.wait_for(lambda: api.get(f"{_DEFAULT_NAMESPACE}/configmaps/kube-root-ca.crt"), "the cluster's CA bundle")
    claim = f"{_DEFAULT_NAMESPACE}/persistentvolumeclaims/shared"
    link.wait_for(lambda: api.get(claim)["status"]["phase"] == "Bound", "the shared claim")
