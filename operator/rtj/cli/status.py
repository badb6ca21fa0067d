"""Fetches what `rtj status` shows, and puts it on the screen."""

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


def show_list(cluster: SyncClient, everywhere: bool, form: Format, watch: bool) -> None:
    path = JOBS if everywhere else cluster.within(JOBS)
    bodies = list(cluster.each(path))
    rows = {body["metadata"]["uid"]: status_text.list_row(_view_of(body), everywhere) for body in bodies}
    header = status_text.list_header(everywhere)
    if form is not Format.TEXT:
        output.dump({"apiVersion": "v1", "kind": "List", "items": bodies}, form)
    elif bodies or watch:
        output.stdout("\n".join(table([header, *rows.values()])))
    elif everywhere:
        output.stderr("There are no jobs in any namespace.")
    else:
        output.stderr(f"There are no jobs in the namespace {cluster.namespace}: -A looks in all of them.")
    known = {body["metadata"]["uid"]: body for body in bodies}
    for event in jobs.retry_stream(lambda: cluster.watch(path)) if watch else ():
        body, is_deleted = event["object"], event["type"] == "DELETED"
        uid, row = body["metadata"]["uid"], status_text.list_row(_view_of(body), everywhere, is_deleted)
        if form is not Format.TEXT and body != known.get(uid):
            output.dump(body, form, is_one_of_many=True)
        elif form is Format.TEXT and row[:-2] != rows.get(uid, [])[:-2]:  # ages are no news
            output.stdout(table([header, *rows.values(), row])[-1])
        known[uid], rows[uid] = body, row
        if is_deleted:
            del known[uid], rows[uid]


def show_job(cluster: SyncClient, name: str, form: Format, full: bool) -> None:
    body = jobs.fetch(cluster, name)
    case = _fetch_view(cluster, body)
    if form is Format.TEXT:
        output.print_lines(status_text.job_lines(case, full))
    else:
        output.dump({**body, "explanation": status_text.explanation_json(case)}, form)


def show_until_finished(cluster: SyncClient, name: str, form: Format, full: bool) -> bool:
    """Say whether the job succeeded."""
    first = jobs.fetch(cluster, name)
    read = _fetch_view(cluster, first)
    with _display(form, full) as display:
        for body in itertools.chain([first], jobs.watch_job(cluster, first)):
            case = replace(read, job=jobs.parse(body), now=time.time())
            if _needs_refetch(read, case):
                with contextlib.suppress(RtjError):  # the watch says if it is more than a hiccup
                    case = read = _fetch_view(cluster, body)
            display(body, case)
            if case.status.is_over:
                return case.status.phase is Phase.SUCCEEDED
    raise RtjError(f"The job {name} was deleted before it ended: `rtj status` lists those that are left.")


def _needs_refetch(read: JobView, case: JobView) -> bool:
    """History, events and pods are not read again for every step."""
    has_changed = (read.status.phase, read.status.attempt) != (case.status.phase, case.status.attempt)
    return has_changed or case.now > read.now + _REREAD_SECONDS


@contextlib.contextmanager
def _display(form: Format, full: bool) -> Iterator[Callable[[Json, JobView], None]]:
    if form is not Format.TEXT:
        yield lambda body, case: output.dump(
            {**body, "explanation": status_text.explanation_json(case)}, form, is_one_of_many=True
        )
    elif output.is_terminal(sys.stdout):
        with output.redrawing() as draw:
            yield lambda body, case: draw(status_text.job_lines(case, full))
    else:
        last: JobView | None = None

        def append(body: Json, case: JobView) -> None:
            nonlocal last
            if last is None or case.status.is_over:
                output.print_lines([*([Line()] if last else []), *status_text.job_lines(case, full)])
            else:
                output.print_lines(status_text.change_lines(last, case, full))
            last = case

        yield append


def _view_of(body: Json) -> JobView:
    return JobView(jobs.parse(body), jobs.created_at(body), time.time())


def _fetch_view(cluster: SyncClient, body: Json) -> JobView:
    case = replace(_view_of(body), usual_namespace=cluster.usual_namespace)
    selector = f"involvedObject.uid={case.job.uid},type=Warning"
    events = cluster.find(cluster.within(EVENTS), fieldSelector=selector) or {}
    case = replace(case, history=jobs.history_of(cluster, body), warnings=events.get("items") or ())
    if case.status.phase not in (Phase.PENDING, Phase.RESTARTING) or case.status.waiting:
        return case
    labels = f"{names.JOB_NAME_LABEL}={case.job.name}"
    found = cluster.find(cluster.within(PODS), labelSelector=labels, limit=_ONE_PAGE)
    if found is None or found["metadata"].get("continue"):
        return case
    return replace(case, pods=[pod for each in found["items"] if (pod := Pod.from_json(each))])
