"""Fetches real Prometheus programs into the cache, and lists the chart's queries."""

import asyncio
import fcntl
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from rtj.sandbox import programs
from rtj.sandbox.errors import SandboxError
from rtj.sandbox.processes import run

MONITORING = Path(__file__).resolve().parents[1] / "charts/rtj/monitoring"
ALERTS = MONITORING / "alerts.yaml"
_CACHE = programs.cache_folder().parent / "prometheus"


def program(name):
    """Debian's `prometheus` or `promtool`. Installing the package would start a server."""
    folder = _CACHE / "debian"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for package in ("prometheus", "promtool"):  # one package until Debian 13
            if not (folder / name).exists():
                _unpack(package, folder)
    return folder / name


def discovering_prometheus():
    """Debian's is built without Kubernetes discovery. conda-forge's has that, but takes longer to fetch."""
    import rattler

    async def install():
        gateway = rattler.Gateway(cache_dir=_CACHE / "index")
        records = await rattler.solve(["conda-forge"], ["prometheus==2.34.0"], gateway=gateway)
        await rattler.install(records, _CACHE / "conda", cache_dir=_CACHE / "packages", show_progress=False)

    if not (path := _CACHE / "conda/bin/prometheus").exists():
        asyncio.run(install())
    return path


def _unpack(package, folder):
    with tempfile.TemporaryDirectory(dir=folder) as name:
        scratch = Path(name)
        try:
            run("apt-get", "download", package, cwd=scratch)
        except SandboxError:
            run("apt-get", *programs.fetch_private_apt_lists(scratch), "download", package, cwd=scratch)
        run("dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch / "root")
        for each in (scratch / "root/usr/bin").iterdir():
            shutil.move(each, folder / each.name)


def promtool(*arguments, stdin=""):
    result = subprocess.run([program("promtool"), *arguments], input=stdin, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def dashboard_queries(text, namespace=".*", job=".*"):
    """Return them as Grafana would send them. Those of its variables are the series whose labels it lists."""
    dashboard = json.loads(text)
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            queries.append(variable["query"].removeprefix("label_values(").rpartition(", ")[0])
    for name, value in {"$namespace": namespace, "$job": job, "$__range": "1h", "$__rate_interval": "5m"}.items():
        queries = [query.replace(name, value) for query in queries]
    return queries
