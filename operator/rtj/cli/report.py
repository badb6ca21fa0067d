"""`rtj report`: fetches a job and its history, and writes the page that `rtj.report.html` renders."""

import sys
import time
from pathlib import Path

from rtj.cli import jobs, output
from rtj.errors import RtjError
from rtj.kube.sync_client import SyncClient
from rtj.report.html.page import render
from rtj.report.job_view import JobView

_STDOUT = "-"


def write(cluster: SyncClient, job: str, file: str | None) -> None:
    """Write the report to `file`: a file, a folder, "-" for stdout, or None for the current folder."""
    body = jobs.fetch(cluster, job)
    view = JobView(jobs.parse(body), jobs.created_at(body), time.time(), jobs.history_of(cluster, body))
    page = render(view).encode()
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
