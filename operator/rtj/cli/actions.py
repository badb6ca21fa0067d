"""The commands that act on one job. Register them with `cls=Command`, for kubectl's `--wait=false`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from rtj.cli.options import Context, JobName, Kubeconfig, Namespace

if TYPE_CHECKING:
    from rtj.cli.acting.handle import Handle

_SPELLINGS = {"--wait=true": "--wait", "--wait=false": "--no-wait"}
_TIMEOUT = "10m"


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [_SPELLINGS.get(each.lower(), each) for each in args])


Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until it is done. --wait=false is --no-wait.")]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait, such as 90s or 1h. 0 is for ever.")]


def checkpoint(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save a checkpoint now, and train on."""
    from rtj.cli.acting import saving

    saving.checkpoint(_open(job, timeout, namespace, context, kubeconfig), wait)


def restart(
    job: JobName,
    now: Annotated[bool, typer.Option("--now", help="End the ranks at once, without a save.")] = False,
    wait: Wait = True,
    timeout: Timeout = _TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save, and start the ranks again in the same pods. It costs no retry."""
    from rtj.cli.acting import lifecycle

    lifecycle.restart(_open(job, timeout, namespace, context, kubeconfig), now, wait)


def suspend(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save, and give the job's pods back."""
    from rtj.cli.acting import lifecycle

    lifecycle.suspend(_open(job, timeout, namespace, context, kubeconfig), wait)


def resume(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Go on with a suspended job."""
    from rtj.cli.acting import lifecycle

    lifecycle.resume(_open(job, timeout, namespace, context, kubeconfig), wait)


def profile(
    job: JobName,
    rank: Annotated[
        list[str] | None,
        typer.Option(metavar="RANKS", help="Such as 3, 0,8 or '1*'. It can be repeated.", show_default="0"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to capture.")] = 3,
    start: Annotated[
        int | None, typer.Option(min=1, help="The first of them.", show_default="a few seconds from now")
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where the pods write the traces.", show_default="the job's own"),
    ] = None,
    wait: Wait = True,
    timeout: Timeout = _TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Trace a few steps of a running job, and say where the traces are."""
    from rtj.cli.acting import profiling

    wish = profiling.Wish(profiling.workers_in(rank or ["0"]), steps, start, path)
    profiling.profile(_open(job, timeout, namespace, context, kubeconfig), wish, wait)


def _open(job: str, timeout: str, namespace: str | None, context: str | None, kubeconfig: str | None) -> "Handle":
    from rtj.cli.acting.handle import Handle, seconds_in
    from rtj.kube import sync_client

    seconds = seconds_in(timeout)
    return Handle(sync_client.connect(namespace, context, kubeconfig), job, seconds)
