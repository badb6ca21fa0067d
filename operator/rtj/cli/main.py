"""The entry point: registers the commands, accepts kubectl's options anywhere on the line, and prints errors.

Nothing that this module imports may be slow to import, since `rtj --help` and every completion go through it.
"""

import itertools
import os
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from rtj.cli import commands, completion, output, sandbox
from rtj.errors import RtjError
from rtj.text import clause

_DEBUG_ENV = "RTJ_DEBUG"

_OPTIONS_WITH_VALUE = ("-n", "--namespace", "--context", "--kubeconfig", "-o", "--output")
_OPTIONS_WITH_JOINED_VALUE = ("-n", "-o", "--namespace=", "--context=", "--kubeconfig=", "--output=")
_FLAGS = ("-A", "--all-namespaces")


class _Commands(TyperGroup):
    """The top-level group. It rewrites `--version` and moves kubectl's options before Typer parses the line."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = ["version"] if args == ["--version"] else args
        groups = [name for name, command in self.commands.items() if isinstance(command, TyperGroup)]
        return super().parse_args(ctx, move_global_options(args, groups))


app = typer.Typer(
    cls=_Commands,
    help="Keep distributed PyTorch training running on Kubernetes.\n\n"
    "Commands find the cluster as kubectl does, and take its -n, --context and --kubeconfig.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # importing rich would double the time that --help takes
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("status")(commands.status_command)
app.command("logs")(commands.logs_command)
app.command("report")(commands.report_command)
app.command("checkpoint", cls=commands.WaitingCommand)(commands.checkpoint_command)
app.command("restart", cls=commands.WaitingCommand)(commands.restart_command)
app.command("suspend", cls=commands.WaitingCommand)(commands.suspend_command)
app.command("resume", cls=commands.WaitingCommand)(commands.resume_command)
app.command("profile", cls=commands.WaitingCommand)(commands.profile_command)
app.add_typer(commands.nodes_app, name="nodes")
app.command("doctor")(commands.doctor_command)
app.command("convert")(commands.convert_command)
app.command("stragglers")(commands.stragglers_command)
app.command("completion")(completion.completion_command)
app.add_typer(sandbox.app, name="sandbox")
app.command("demo")(commands.demo_command)
app.command("files")(commands.files_command)
app.command("version")(commands.version_command)


def run(words: list[str], name: str = "rtj") -> int:
    """Run one command line and return its exit code. Typer handles Ctrl-C and a broken pipe without a message."""
    try:
        completion.prepare()
        app(words, prog_name=name)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    except RtjError as error:
        output.stderr(str(error))
    except Exception as error:
        if os.environ.get(_DEBUG_ENV):
            raise
        what = clause(f"{type(error).__name__}: {error}")
        output.stderr(f"rtj failed unexpectedly ({what}): run it again with {_DEBUG_ENV}=1, and report what it prints.")
    return 1


def main() -> None:
    sys.exit(run(sys.argv[1:], "kubectl rtj" if Path(sys.argv[0]).stem == "kubectl-rtj" else "rtj"))


def complete_for_kubectl() -> None:
    """The entry point of `kubectl_complete-rtj`, which kubectl calls with the words after `kubectl rtj`."""
    output.stdout("\n".join(completion.for_kubectl(app, sys.argv[1:])))


def move_global_options(words: Sequence[str], groups: Collection[str]) -> list[str]:
    """Move options such as `-n` from before the command's name to after it.

    kubectl takes them anywhere on the line, whereas each command here declares its own. `groups` are the commands that
    have subcommands.
    """
    rest, command, moved = iter(words), list[str](), list[str]()
    for word in rest:
        if word in _OPTIONS_WITH_VALUE:
            moved += [word, *itertools.islice(rest, 1)]
        elif word in _FLAGS or word.startswith(_OPTIONS_WITH_JOINED_VALUE):
            moved.append(word)
        elif word.startswith("-") and command:
            return [*command, *moved, word, *rest]
        else:
            command.append(word)
            if word not in groups:
                break
    if not command or command[0].startswith("-"):
        return [*command, *rest]  # no command, so only the help can be shown
    return [*command, *moved, *rest]
