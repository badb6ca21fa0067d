"""`Sandbox`, through which the CLI, tests and benchmarks start, use and stop a cluster.

`up` checks the machine, fetches the programs, fills the sandbox's folder, launches the control plane's process, waits
until a pod could run, and installs the chart. `down` kills the sandbox's PID 1 and clears the folder.
"""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rtj.sandbox import chart as charts
from rtj.sandbox import folder as folders
from rtj.sandbox import images, namespaces, processes, programs, requirements, settings
from rtj.sandbox.api import Api
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.faults import Faults
from rtj.sandbox.layout import MAX_WORKERS, OPERATOR_NODE, ClusterConfig, SandboxFolder
from rtj.sandbox.processes import last_lines, last_log_line, run
from rtj.sandbox.rpc import SandboxClient

_LONGEST_OUTAGE_SECONDS = 86400

_DEFAULT_NAMESPACE = "/api/v1/namespaces/default"


class Sandbox:
    """A handle on the sandbox in one folder, running or not. The cluster outlives the process that started it."""

    def __init__(self, path: str | Path | None = None) -> None:
        self._folder = SandboxFolder(Path(path or folders.default_path()).resolve())

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def shared(self) -> Path:
        """The folder behind the claim `shared`."""
        return self._folder.shared

    @property
    def kubeconfig(self) -> Path:
        return self._folder.kubeconfig

    @property
    def logs(self) -> Path:
        return self._folder.state.logs

    @property
    def is_running(self) -> bool:
        return processes.live_pid(self._folder.process_record) is not None

    @property
    def workers(self) -> list[str]:
        return [machine.name for machine in self._client().config.machines if machine.name != OPERATOR_NODE]

    @property
    def faults(self) -> Faults:
        return Faults(self._client())

    @property
    def api(self) -> Api:
        """A minimal client of the API server. Use it for polling, where kubectl would take far more CPU."""
        return self._client().api

    def env(self) -> dict[str, str]:
        """Return the variables under which plain kubectl and helm reach this sandbox."""
        tools = str(Path(self._client().config.programs, "bin"))
        others = [entry for entry in os.get_exec_path() if entry != tools]
        return {"KUBECONFIG": str(self.kubeconfig), "PATH": ":".join([tools, *others]), "RTJ_SHARED": str(self.shared)}

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
        """Run kubectl against this sandbox, and return its stdout."""
        return run("kubectl", *arguments, stdin=stdin, env=os.environ | self.env())

    def up(
        self,
        nodes: int = 4,
        gpus: int = 1,
        chart: Path | None = charts.DEFAULT_CHART,
        values: Sequence[str] = (),
        report: Callable[[str], None] = lambda step: None,
    ) -> None:
        """Start the cluster and return when it is ready. `values` are Helm's key=value. A failure leaves nothing."""
        if not 1 <= nodes <= MAX_WORKERS:
            raise SandboxError(f"The sandbox takes 1 to {MAX_WORKERS} nodes, not {nodes}.")
        if gpus < 0:
            raise SandboxError(f"A node takes 0 or more GPUs, not {gpus}.")
        self._require_stopped()
        charts.check_request(chart, values)
        cache, python_folders = programs.cache_folder(), images.python_folders()
        requirements.require_capable_machine(cache, python_folders)
        folders.claim(self._folder)
        with folders.locked(self._folder):
            self._require_stopped()
            try:
                programs.fetch(cache, report)
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    port, token = listener.getsockname()[1], secrets.token_hex(24)
                    self._start_cluster(
                        ClusterConfig(nodes, gpus, port, token, str(cache), python_folders), listener, report
                    )
                if chart is not None:
                    report("Installing the chart")
                    charts.install(chart, values, self.env())
            except BaseException:
                self._stop(purge=False)
                raise

    def down(self, purge: bool = False) -> None:
        """Remove the cluster, if there is one. Files in `shared` stay for the next `up`, unless `purge` is set."""
        if self._folder.marker.exists():
            with folders.locked(self._folder):
                self._stop(purge)

    def load(self, archive: str | Path) -> None:
        """Import a Docker or OCI image archive on every node. One that is powered off gets it when it boots."""
        client = self._client()
        _require_image_archive(Path(archive))
        copy = self._folder.state.images / f"{time.time_ns()}.partial"
        shutil.copyfile(archive, copy)
        namespaces.chown_to_sandbox_root(copy)
        copy = copy.rename(copy.with_suffix(".tar"))
        running = [
            machine.name for machine in client.config.machines if client.call_control_plane("is_on", machine.name)
        ]
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: client.call_node(node, "import_new_images"), running))
        except BaseException:
            # Left in place, a broken archive would fail every later boot.
            copy.unlink()
            raise

    def restart_api_server(self, down_for: float = 0) -> None:
        """Kill the API server, start it on the same etcd after `down_for` seconds, and return when it is ready."""
        if not 0 <= down_for <= _LONGEST_OUTAGE_SECONDS:
            raise SandboxError(f"The API server can be down for 0 to {_LONGEST_OUTAGE_SECONDS} s, not {down_for:g}.")
        client = self._client()
        # The control plane's process runs the timer, so the server comes back even if the caller is interrupted.
        client.call_control_plane("restart_api_server", down_for)
        time.sleep(down_for)
        _wait_for_api_server(self._folder, client, "The API server did not come back")

    def freeze_controllers(self) -> None:
        """Stop the scheduler and the controller manager for good, so that nodes and pods can be simulated."""
        for program, *_ in (settings.CONTROLLER_MANAGER, settings.SCHEDULER):
            self._client().call_control_plane("freeze", program)

    def _start_cluster(self, config: ClusterConfig, listener: socket.socket, report: Callable[[str], None]) -> None:
        report("Starting the control plane")
        folders.remove_tree(self._folder.state.path)
        folders.populate(self._folder, config)
        _launch_control_plane(self._folder, listener)
        # Only the control plane's process may hold the port, so that connections fail at once if it dies.
        listener.close()
        client = SandboxClient(self._folder.state)
        _wait_for_api_server(self._folder, client, "The sandbox did not start")
        start_share_watcher(self._folder)
        report("Starting the nodes")
        _prepare_for_pods(client)

    def _stop(self, purge: bool) -> None:
        processes.kill_recorded(self._folder.process_record)
        folders.clear(self._folder, purge)

    def _require_stopped(self) -> None:
        if self.is_running:
            raise SandboxError(f"A sandbox is already running in {self.path}: run `rtj sandbox down` first.")

    def _client(self) -> SandboxClient:
        if not self.is_running:
            raise SandboxError(f"No sandbox is running in {self.path}: start one with `rtj sandbox up`.")
        return SandboxClient(self._folder.state)


def _require_image_archive(path: Path) -> None:
    if not path.is_file():
        raise SandboxError(f"There is no file {path}: name an archive made by `docker save` or `buildah push`.")
    try:
        with tarfile.open(path, "r:") as archive:
            names = {os.path.normpath(name) for name in archive.getnames()}
    except tarfile.TarError:
        names = set()
    if not names & {"manifest.json", "index.json"}:
        raise SandboxError(
            f"{path} is not an uncompressed image archive: make one with `docker save` or `buildah push`."
        )


def _launch_control_plane(folder: SandboxFolder, listener: socket.socket) -> None:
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
        stderr = launcher.communicate()[1]
    finally:
        # Wait even on Ctrl-C: the launcher must record the sandbox's PID 1 before that can be killed.
        launcher.wait()
    if launcher.returncode:
        raise SandboxError(f"The sandbox did not start: {last_lines(stderr)}")


def start_share_watcher(folder: SandboxFolder) -> None:
    """Start `rtj.sandbox.sharing` on the host. It exits when the sandbox does."""
    if control_plane := processes.live_pid(folder.process_record):
        run(sys.executable, "-P", "-m", "rtj.sandbox.sharing", folder.shared, str(control_plane))


def _wait_for_api_server(folder: SandboxFolder, client: SandboxClient, failure: str) -> None:
    def is_ready() -> bool:
        if processes.live_pid(folder.process_record) is None:
            raise SandboxError(f"{failure}: {last_log_line(folder.state.log('control-plane'))}")
        return client.api.is_ready() and client.api.get(_DEFAULT_NAMESPACE) is not None

    client.wait_for(is_ready, "the API server")


def _prepare_for_pods(client: SandboxClient) -> None:
    """Create the shared claim, and wait for the nodes and for the objects that a first pod needs."""
    api = client.api
    api.create("/api/v1/persistentvolumes", settings.SHARED_VOLUME)
    api.create(f"{_DEFAULT_NAMESPACE}/persistentvolumeclaims", settings.SHARED_CLAIM)
    for machine in client.config.machines:
        client.bring_into_service(machine.name)
    client.wait_for(lambda: api.get(f"{_DEFAULT_NAMESPACE}/serviceaccounts/default"), "the default service account")
    client.wait_for(lambda: api.get(f"{_DEFAULT_NAMESPACE}/configmaps/kube-root-ca.crt"), "the cluster's CA bundle")
    claim = f"{_DEFAULT_NAMESPACE}/persistentvolumeclaims/shared"
    client.wait_for(lambda: api.get(claim)["status"]["phase"] == "Bound", "the shared claim")
