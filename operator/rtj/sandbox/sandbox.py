"""The sandbox as the command line, tests and benchmarks use it."""

import os
import secrets
import shutil
import socket
import tarfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rtj.sandbox import chart as charts
from rtj.sandbox import folder as folders
from rtj.sandbox import preflight, process, programs, settings, startup, userns, workspace
from rtj.sandbox.api import Api
from rtj.sandbox.commands import run
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.faults import Faults
from rtj.sandbox.layout import MAX_WORKERS, OPERATOR_NODE, SandboxFolder
from rtj.sandbox.link import Link
from rtj.sandbox.plan import Plan

_LONGEST_OUTAGE_SECONDS = 86400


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
        return process.live_pid(self._folder.process_record) is not None

    @property
    def workers(self) -> list[str]:
        return [machine.name for machine in self._link().plan.machines if machine.name != OPERATOR_NODE]

    @property
    def faults(self) -> Faults:
        return Faults(self._link())

    @property
    def api(self) -> Api:
        """A light client, for those who poll: kubectl takes far more CPU."""
        return self._link().api

    def env(self) -> dict[str, str]:
        """Return the variables under which plain kubectl and helm reach this sandbox."""
        tools = str(Path(self._link().plan.programs, "bin"))
        others = [entry for entry in os.get_exec_path() if entry != tools]
        return {"KUBECONFIG": str(self.kubeconfig), "PATH": ":".join([tools, *others]), "RTJ_SHARED": str(self.shared)}

    def kubectl(self, *arguments: str | Path, stdin: str = "") -> str:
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
        cache, python_folders = programs.cache_folder(), workspace.python_folders()
        preflight.require_capable_machine(cache, python_folders)
        folders.claim(self._folder)
        with folders.locked(self._folder):
            self._require_stopped()
            try:
                programs.fetch(cache, report)
                with socket.create_server(("127.0.0.1", 0)) as listener:
                    port, token = listener.getsockname()[1], secrets.token_hex(24)
                    self._start_cluster(Plan(nodes, gpus, port, token, str(cache), python_folders), listener, report)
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
        link = self._link()
        _require_image_archive(Path(archive))
        copy = self._folder.state.images / f"{time.time_ns()}.partial"
        shutil.copyfile(archive, copy)
        userns.hand_over(copy)
        copy = copy.rename(copy.with_suffix(".tar"))
        running = [machine.name for machine in link.plan.machines if link.ask_hub("is_on", machine.name)]
        try:
            with ThreadPoolExecutor() as pool:
                list(pool.map(lambda node: link.ask_node(node, "import_new_images"), running))
        except BaseException:
            # Left in place, a broken archive would fail every later boot.
            copy.unlink()
            raise

    def restart_api_server(self, down_for: float = 0) -> None:
        """Kill the API server, start it on the same etcd after `down_for` seconds, and return when it is ready."""
        if not 0 <= down_for <= _LONGEST_OUTAGE_SECONDS:
            raise SandboxError(f"The API server can be down for 0 to {_LONGEST_OUTAGE_SECONDS} s, not {down_for:g}.")
        link = self._link()
        # The hub keeps the time, so the server comes back even if the caller is interrupted.
        link.ask_hub("restart_api_server", down_for)
        time.sleep(down_for)
        startup.wait_for_api_server(self._folder, link, "The API server did not come back")

    def freeze_controllers(self) -> None:
        """Stop the scheduler and the controllers for good, so that nodes and pods can be simulated."""
        for program, *_ in (settings.CONTROLLER_MANAGER, settings.SCHEDULER):
            self._link().ask_hub("freeze", program)

    def _start_cluster(self, plan: Plan, listener: socket.socket, report: Callable[[str], None]) -> None:
        report("Starting the control plane")
        folders.remove_tree(self._folder.state.path)
        folders.populate(self._folder, plan)
        startup.launch_hub(self._folder, listener)
        # Only the hub may hold the port, so that connections fail at once if it dies.
        listener.close()
        link = Link(self._folder.state)
        startup.wait_for_api_server(self._folder, link, "The sandbox did not start")
        startup.share_files(self._folder)
        report("Starting the nodes")
        startup.furnish(link)

    def _stop(self, purge: bool) -> None:
        process.kill(self._folder.process_record)
        folders.clear(self._folder, purge)

    def _require_stopped(self) -> None:
        if self.is_running:
            raise SandboxError(f"A sandbox is already running in {self.path}: run `rtj sandbox down` first.")

    def _link(self) -> Link:
        if not self.is_running:
            raise SandboxError(f"No sandbox is running in {self.path}: start one with `rtj sandbox up`.")
        return Link(self._folder.state)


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
