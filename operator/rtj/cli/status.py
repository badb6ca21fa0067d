"""`rtj status`: how jobs are doing, and what has happened to one."""

from typing import Annotated

import typer

from rtj.cli.options import AllNamespaces, Context, Format, Kubeconfig, Namespace, OptionalJobName, Output


def status(
    job: OptionalJobName = None,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Go on until the job ends; exit 1 if it fails.")] = False,
    full: Annotated[bool, typer.Option("--full", help="Show every incident, with all its evidence.")] = False,
    form: Output = Format.TEXT,
    all_namespaces: AllNamespaces = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show how a job is doing and what went wrong, or list the jobs.

    For each incident: what happened, whose fault it was, what rtj did, and what it cost.
    """
    from rtj.cli import jobs, views
    from rtj.kube import sync_client

    cluster = sync_client.connect(namespace, context, kubeconfig)
    if job is None:
        views.show_list(cluster, all_namespaces, form, watch)
        return
    if all_namespaces:
        cluster.namespace = jobs.namespace_of(cluster, job)
    if not watch:
        views.show_job(cluster, job, form, full)
    elif not views.watch_job(cluster, job, form, full):
        raise typer.Exit(1)
