"""The entry point. Commands import what they need when they run, so that `rtj --help` stays quick."""

import os
import sys
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperGroup

from rtj.cli import (
    actions,
    arguments,
    completion,
    convert,
    doctor_command,
    logs,
    nodes,
    output,
    report,
    sandbox,
    shipped,
    status,
    stragglers,
)
from rtj.errors import RtjError
from rtj.text import clause

_DEBUG_ENV = "RTJ_DEBUG"


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        args = ["version"] if args == ["--version"] else args
        groups = [name for name, command in self.commands.items() if isinstance(command, TyperGroup)]
        return super().parse_args(ctx, arguments.reordered(args, groups))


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
app.command("status")(status.status)
app.command("logs")(logs.logs)
app.command("report")(report.report)
app.command("checkpoint", cls=actions.Command)(actions.checkpoint)
app.command("restart", cls=actions.Command)(actions.restart)
app.command("suspend", cls=actions.Command)(actions.suspend)
app.command("resume", cls=actions.Command)(actions.resume)
app.command("profile", cls=actions.Command)(actions.profile)
app.add_typer(nodes.app, name="nodes")
app.command("doctor")(doctor_command.doctor)
app.command("convert")(convert.convert)
app.command("stragglers")(stragglers.stragglers)
app.command("completion")(completion.script)
app.add_typer(sandbox.app, name="sandbox")
app.command("demo")(shipped.demo)
app.command("files")(shipped.files)


@app.command()
def version() -> None:
    """Print this command's version."""
    from importlib import metadata

    output.say(f"rtj {metadata.version('rtj')}")


def run(words: list[str], name: str = "rtj") -> int:
    """Return the exit code. Typer itself is quiet about Ctrl-C and a broken pipe."""
    try:
        completion.prepare()
        app(words, prog_name=name)
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        return 130
    except RtjError as error:
        output.note(str(error))
    except Exception as error:
        if os.environ.get(_DEBUG_ENV):
            raise
        what = clause(f"{type(error).__name__}: {error}")
        output.note(f"rtj failed unexpectedly ({what}): run it again with {_DEBUG_ENV}=1, and report what it prints.")
    return 1


def main() -> None:
    sys.exit(run(sys.argv[1:], "kubectl rtj" if Path(sys.argv[0]).stem == "kubectl-rtj" else "rtj"))


def complete_for_kubectl() -> None:
    """`kubectl_complete-rtj`, which kubectl calls with the words after `kubectl rtj`."""
    output.say("\n".join(completion.for_kubectl(app, sys.argv[1:])))
