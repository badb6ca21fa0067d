"""`rtj status`: fetches jobs, their histories, events and pods, and prints them once or as they change.

The text comes from `rtj.report.status_text`.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from rtj.api import names
from rtj.api.model import Json
from rtj.api.status import Phase
from rtj.cli import jobs, output
from rtj.cli.options import Format
from rtj.cluster.pods import Pod
from rtj.errors import RtjError
from rtj.kube.protocol import EVENTS, JOBS, PODS
from rtj.kube.sync_client import SyncClient
from rtj.report import status_text
from rtj.report.job_view import JobView
from rtj.text import Line, table

_ONE_PAGE = "250"  # enough for a summary, in a job of any size
_REREAD_SECONDS = 30.0


def show_list(cluster: SyncClient, all_namespaces: bool, fmt: Format, watch: bool) -> None:
    """Print one row for each job. With `watch`, go on to print a row whenever one changes."""
    path = JOBS if all_namespaces else cluster.within(JOBS)
    bodies = list(cluster.each(path))
    rows = {body["metadata"]["uid"]: status_text.list_row(_view_of(body), all_namespaces) for body in bodies}
    header = status_text.list_header(all_namespaces)
    if fmt is not Format.TEXT:
        output.dump({"apiVersion": "v1", "kind": "List", "items": bodies}, fmt)
    elif bodies or watch:
        output.stdout("\n".join(table([header, *rows.values()])))
    elif all_namespaces:
        output.stderr("There are no jobs in any namespace.")
    else:
        output.stderr(f"There are no jobs in the namespace {cluster.namespace}: -A looks in all of them.")
    known = {body["metadata"]["uid"]: body for body in bodies}
    for event in jobs.retry_stream(lambda: cluster.watch(path)) if watch else ():
        body, is_deleted = event["object"], event["type"] == "DELETED"
        uid, row = body["metadata"]["uid"], status_text.list_row(_view_of(body), all_namespaces, is_deleted)
        if fmt is not Format.TEXT and body != known.get(uid):
            output.dump(body, fmt, is_one_of_many=True)
        elif fmt is Format.TEXT and row[:-2] != rows.get(uid, [])[:-2]:  # the last two hold ages
            output.stdout(table([header, *rows.values(), row])[-1])
        known[uid], rows[uid] = body, row
        if is_deleted:
            del known[uid], rows[uid]


def show_job(cluster: SyncClient, name: str, fmt: Format, full: bool) -> None:
    body = jobs.fetch(cluster, name)
    view = _fetch_view(cluster, body)
    if fmt is Format.TEXT:
        output.print_lines(status_text.job_lines(view, full))
    else:
        output.dump({**body, "explanation": status_text.explanation_json(view)}, fmt)


def show_until_finished(cluster: SyncClient, name: str, fmt: Format, full: bool) -> bool:
    """Print the job as it changes, until it ends. Return whether it succeeded."""
    first = jobs.fetch(cluster, name)
    fetched = _fetch_view(cluster, first)
    with _display(fmt, full) as display:
        for body in itertools.chain([first], jobs.watch_job(cluster, first)):
            view = replace(fetched, job=jobs.parse(body), now=time.time())
            if _needs_refetch(fetched, view):
                with contextlib.suppress(RtjError):  # the watch reports a lasting failure
                    view = fetched = _fetch_view(cluster, body)
            display(body, view)
            if view.status.is_over:
                return view.status.phase is Phase.SUCCEEDED
    raise RtjError(f"The job {name} was deleted before it ended: `rtj status` lists those that are left.")


def _needs_refetch(fetched: JobView, view: JobView) -> bool:
    """Return whether to fetch the history, events and pods again. That is too costly to do at every step."""
    has_changed = (fetched.status.phase, fetched.status.attempt) != (view.status.phase, view.status.attempt)
    return has_changed or view.now > fetched.now + _REREAD_SECONDS


@contextlib.contextmanager
def _display(fmt: Format, full: bool) -> Iterator[Callable[[Json, JobView], None]]:
    """Yield a function that shows a new state: as data, redrawn on a terminal, or as changes added to a pipe."""
    if fmt is not Format.TEXT:
        yield lambda body, view: output.dump(
            {**body, "explanation": status_text.explanation_json(view)}, fmt, is_one_of_many=True
        )
    elif output.is_terminal(sys.stdout):
        with output.redrawing() as draw:
            yield lambda body, view: draw(status_text.job_lines(view, full))
    else:
        last: JobView | None = None

        def append(body: Json, view: JobView) -> None:
            nonlocal last
            if last is None or view.status.is_over:
                output.print_lines([*([Line()] if last else []), *status_text.job_lines(view, full)])
            else:
                output.print_lines(status_text.change_lines(last, view, full))
            last = view

        yield append


def _view_of(body: Json) -> JobView:
    return JobView(jobs.parse(body), jobs.created_at(body), time.time())


def _fetch_view(cluster: SyncClient, body: Json) -> JobView:
    """Return the job with its history and warning events, and with its pods while they are starting."""
    view = replace(_view_of(body), usual_namespace=cluster.usual_namespace)
    selector = f"involvedObject.uid={view.job.uid},type=Warning"
    events = cluster.find(cluster.within(EVENTS), fieldSelector=selector) or {}
    view = replace(view, history=jobs.history_of(cluster, body), warnings=events.get("items") or ())
    if view.status.phase not in (Phase.PENDING, Phase.RESTARTING) or view.status.waiting:
        return view
    labels = f"{names.JOB_NAME_LABEL}={view.job.name}"
    found = cluster.find(cluster.within(PODS), labelSelector=labels, limit=_ONE_PAGE)
    if found is None or found["metadata"].get("continue"):
        return view
    return replace(view, pods=[pod for each in found["items"] if (pod := Pod.from_json(each))])
