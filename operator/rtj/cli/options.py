"""The options that all commands share with kubectl, and the argument that names a job."""

import enum
from typing import Annotated

import typer

from rtj.cli import completion

_KINDS = ("rtj", "rtjs", "resilienttrainingjob", "resilienttrainingjobs")


class Format(enum.StrEnum):
    """The values of `-o`."""

    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


def job_name(argument: str | None) -> str | None:
    """Return the name in NAME, rtj/NAME, or a line of `kubectl get -o name`."""
    if argument is None:
        return None
    kind, slash, name = argument.rpartition("/")
    if slash and kind.partition(".")[0].lower() not in _KINDS:
        raise typer.BadParameter("give NAME or rtj/NAME, and the namespace with -n.")
    if not name.strip("."):
        raise typer.BadParameter("give the name of a job; `rtj status` lists them.")
    return name


_JOB = typer.Argument(metavar="JOB", help="NAME or rtj/NAME.", callback=job_name, autocompletion=completion.jobs)

JobName = Annotated[str, _JOB]
OptionalJobName = Annotated[str | None, _JOB]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace", "-n", help="The namespace, if not the context's.", autocompletion=completion.namespaces
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]
Context = Annotated[
    str | None,
    typer.Option(
        "--context", help="The kubeconfig's context, if not the current one.", autocompletion=completion.contexts
    ),
]
Kubeconfig = Annotated[
    str | None,
    typer.Option("--kubeconfig", metavar="FILE", help="Use this, not KUBECONFIG or ~/.kube/config."),
]
Output = Annotated[Format, typer.Option("--output", "-o", help="The format.")]
