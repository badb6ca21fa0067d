"""`rtj logs`: a rank's output, through all the pods and attempts that it has had."""

from typing import Annotated

import typer

from rtj.cli.options import Context, JobName, Kubeconfig, Namespace
from rtj.errors import RtjError


def logs(
    job: JobName,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="This rank, and not rank 0.")] = None,
    all_ranks: Annotated[bool, typer.Option("--all-ranks", help="Every rank, in a job of up to 32 pods.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this attempt, from 1.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job or the attempt ends.")] = False,
    tail: Annotated[int, typer.Option(min=-1, metavar="N", show_default=False, help="Only the last N lines.")] = -1,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Begin each line with its time.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a job's output, across restarts and replaced pods.

    Incidents appear in their place, with the culprit's last lines, also after its pod is gone.
    """
    from rtj.cli import log_reading
    from rtj.kube import sync_client
    from rtj.report.log_filter import LogQuery

    if all_ranks and rank is not None:
        raise RtjError("Pass either --rank or --all-ranks, not both.")
    wish = LogQuery(None if all_ranks else rank or 0, attempt, every_culprit=rank is None, timestamps=timestamps)
    log_reading.show(sync_client.connect(namespace, context, kubeconfig), job, wish, tail, follow)
