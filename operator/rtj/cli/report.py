"""`rtj report`."""

import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from rtj.cli import output
from rtj.cli.options import Context, JobName, Kubeconfig, Namespace
from rtj.errors import RtjError

_STDOUT = "-"

File = Annotated[
    str | None,
    typer.Option(
        "--file", metavar="PATH", help="A file, a folder, or - for stdout. By default JOB-report.html, in this folder."
    ),
]


def report(
    job: JobName,
    file: File = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Write one HTML page: what happened to a job, whose fault it was, and what it cost."""
    from rtj.cli import jobs
    from rtj.kube import sync_client
    from rtj.report.html.page import render
    from rtj.report.job_view import JobView

    cluster = sync_client.connect(namespace, context, kubeconfig)
    body = jobs.fetch(cluster, job)
    case = JobView(jobs.parse(body), jobs.created_at(body), time.time(), jobs.history_of(cluster, body))
    page = render(case).encode()
    if file == _STDOUT:
        sys.stdout.buffer.write(page)
        sys.stdout.flush()
    else:
        output.stdout(f"Wrote {_save(page, file, f'{job}-report.html')}")


def _save(page: bytes, file: str | None, default_name: str) -> Path:
    path = Path(file or default_name)
    try:
        if file and (file.endswith("/") or path.is_dir()):
            path /= default_name
        path.write_bytes(page)
    except OSError as error:
        raise RtjError(f"{path} can't be written ({error.strerror}): name another place with --file.") from None
    return path.absolute()
