"""`rtj nodes`: the nodes that jobs keep off, and releasing one."""

from typing import Annotated

import typer

from rtj.cli.options import AllNamespaces, Context, Format, Kubeconfig, Namespace, Output

app = typer.Typer(help="List the nodes that jobs keep off, or release one.")


@app.callback(invoke_without_command=True)
def nodes(
    ctx: typer.Context,
    all_namespaces: AllNamespaces = False,
    form: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    if ctx.invoked_subcommand is None:
        from rtj.cli.quarantine import commands
        from rtj.kube import sync_client

        commands.show(sync_client.connect(namespace, context, kubeconfig), all_namespaces, form)


@app.command("release")
def release(
    node: Annotated[str, typer.Argument(metavar="NODE", help="NAME or node/NAME.")],
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """End a node's quarantine for the namespace."""
    from rtj.cli.quarantine import commands
    from rtj.kube import sync_client

    cluster = sync_client.connect(namespace, context, kubeconfig)
    commands.release(cluster, node.removeprefix("node/").removeprefix("nodes/"))
