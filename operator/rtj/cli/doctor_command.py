"""`rtj doctor`. `examination` fetches, and the other modules judge what it fetched."""

from typing import Annotated

import typer

from rtj.cli.options import Context, Format, Kubeconfig, Namespace, Output


def doctor(
    files: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="FILE", help="A manifest, a folder of them, or - for standard input."),
    ] = None,
    form: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check the installation, and a manifest against the cluster. It changes nothing."""
    from rtj.cli import output
    from rtj.cli.doctor import examination, findings, manifests
    from rtj.kube import sync_client

    manifest = manifests.read(files) if files else None
    sections = examination.examine(sync_client.connect(namespace, context, kubeconfig), manifest, namespace)
    if form is Format.TEXT:
        output.show(findings.lines_of(sections))
    else:
        output.dump(findings.to_json(sections), form)
    if findings.number_of(sections, findings.Verdict.FAILED):
        raise typer.Exit(1)
