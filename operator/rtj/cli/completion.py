"""Shell completion, for `rtj` and for `kubectl rtj`.

`jobs`, `namespaces` and `contexts` complete the values of options. They print no error and give up after 3 s, since the
user is in the middle of typing.
"""

import enum
import os
from typing import TYPE_CHECKING, Annotated

import typer

from rtj.errors import RtjError

if TYPE_CHECKING:
    from rtj.kube.sync_client import SyncClient

_TIMEOUT_SECONDS = 3.0
_REQUEST_ENV = "_RTJ_COMPLETE"
_NO_FILES, _FILES = ":4", ":0"  # whether the shell should offer file names too


class Shell(enum.StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"
    POWERSHELL = "powershell"


def completion_command(shell: Annotated[Shell, typer.Argument(help="Your shell.")]) -> None:
    """Print the script for a shell's completion.

    For bash, add this to ~/.bashrc: source <(rtj completion bash)
    """
    from typer._completion_shared import get_completion_script

    typer.echo(get_completion_script(prog_name="rtj", complete_var=_REQUEST_ENV, shell=shell.value))


def prepare() -> None:
    """Set Typer up to answer if a shell is asking for completions. Typer does so only with `add_completion`."""
    if _REQUEST_ENV in os.environ:
        from typer._completion_classes import completion_init

        completion_init()


def for_kubectl(app: typer.Typer, words: list[str]) -> list[str]:
    """Return the completions of the last of `words`, and then the cobra directive that kubectl expects."""
    from typer._completion_classes import BashComplete

    *before, incomplete = words or [""]
    completer = BashComplete(typer.main.get_command(app), {}, "rtj", _REQUEST_ENV)
    items = completer.get_completions(before, incomplete)
    return [*(item.value for item in items), _NO_FILES if items else _FILES]


def jobs(ctx: typer.Context, incomplete: str) -> list[str]:
    from rtj.kube.protocol import JOBS

    kind, slash, start = incomplete.rpartition("/")
    try:
        cluster = _connect(ctx)
        return [kind + slash + name for name in cluster.names(cluster.within(JOBS)) if name.startswith(start)]
    except RtjError:
        return []


def namespaces(ctx: typer.Context, incomplete: str) -> list[str]:
    try:
        return [name for name in _connect(ctx).names("/api/v1/namespaces") if name.startswith(incomplete)]
    except RtjError:
        return []


def contexts(ctx: typer.Context, incomplete: str) -> list[str]:
    from rtj.kube import kubeconfig

    try:
        return [name for name in kubeconfig.context_names(ctx.params.get("kubeconfig")) if name.startswith(incomplete)]
    except RtjError:
        return []


def _connect(ctx: typer.Context) -> "SyncClient":
    from rtj.kube.sync_client import connect

    given = ctx.params.get
    return connect(given("namespace"), given("context"), given("kubeconfig"), _TIMEOUT_SECONDS)
