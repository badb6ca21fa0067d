"""`rtj sandbox` and its subcommands. `rtj.sandbox` does the work, and is imported only when one of them runs."""

import contextlib
import enum
import shlex
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer_sidecar.protocol.durations import parse_duration

if TYPE_CHECKING:
    from rtj.sandbox import Sandbox

app = typer.Typer(
    help="Run a real Kubernetes cluster on this machine.\n\n"
    "It needs no Docker or root. RTJ_SANDBOX_DIR names its folder.",
    no_args_is_help=True,
)


class FaultKind(enum.StrEnum):
    PREEMPT = "preempt"
    POWEROFF = "poweroff"
    PARTITION = "partition"
    SLOW = "slow"
    HEAL = "heal"
    APISERVER = "apiserver"


@app.command()
def up(
    nodes: Annotated[int, typer.Option(help="Workers, named node1, node2 and so on.")] = 4,
    gpus: Annotated[int, typer.Option(help="Fake GPUs on each worker, for scheduling.")] = 1,
    chart: Annotated[Path | None, typer.Option(help="The chart, if not the one that comes with rtj.")] = None,
    no_chart: Annotated[bool, typer.Option("--no-chart", help="Start the cluster without rtj.")] = False,
    values: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A chart value.")] = None,
) -> None:
    """Start the cluster, install the chart, and return when both are ready."""
    from rtj.sandbox.chart import DEFAULT_CHART

    if chart and no_chart:
        raise _failure("Pass either --chart or --no-chart, not both.")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    started = time.monotonic()
    with _sandbox() as sandbox:
        sandbox.up(nodes, gpus, None if no_chart else chart or DEFAULT_CHART, values or [], report=_print)
    _print(f'Ready after {time.monotonic() - started:.0f} s. To use it: eval "$(rtj sandbox env)"')


@app.command()
def env() -> None:
    """Print shell exports for KUBECONFIG, PATH (kubectl, helm) and RTJ_SHARED."""
    with _sandbox() as sandbox:
        for name, value in sandbox.env().items():
            print(f"export {name}={shlex.quote(value)}")


@app.command()
def load(archive: Annotated[Path, typer.Argument(help="From `docker save` or `buildah push`.")]) -> None:
    """Import an image archive on every node."""
    with _sandbox() as sandbox:
        sandbox.load(archive)
    _print(f"Loaded {archive}.")


@app.command()
def fault(
    kind: Annotated[FaultKind, typer.Argument(help="The fault. heal undoes any fault of a node.")],
    node: Annotated[str, typer.Argument(help="Such as node2. apiserver takes none.", show_default=False)] = "",
    notice: Annotated[str | None, typer.Option(help="preempt: time until the power-off.", show_default="30s")] = None,
    speed: Annotated[float | None, typer.Option(help="slow: share of full speed.", show_default="0.5")] = None,
    down_for: Annotated[str | None, typer.Option(help="apiserver: time until it restarts.", show_default="0s")] = None,
) -> None:
    """Preempt, power off, partition, slow or heal a node, or kill the API server and start it again."""
    if bool(node) == (kind == FaultKind.APISERVER):
        raise _failure("apiserver takes no node." if node else f"{kind} needs a node, such as node2.")
    if down_for is not None and kind != FaultKind.APISERVER:
        raise _failure("--down-for goes only with apiserver.")
    if notice is not None and kind != FaultKind.PREEMPT:
        raise _failure("--notice goes only with preempt.")
    if speed is not None and kind != FaultKind.SLOW:
        raise _failure("--speed goes only with slow.")
    notice_seconds = _seconds("--notice", "30s" if notice is None else notice)
    down_seconds = _seconds("--down-for", "0s" if down_for is None else down_for)
    with _sandbox() as sandbox:
        faults = sandbox.faults
        match kind:
            case FaultKind.PREEMPT:
                faults.announce_preemption(node)
                _print(f"{node} is tainted and being drained. It loses power in {notice_seconds:g} s.")
                _print(
                    f"{node} is powered off." if faults.preempt(node, notice_seconds) else f"{node} was healed in time."
                )
            case FaultKind.POWEROFF:
                faults.power_off(node)
                _print(f"{node} is powered off.")
            case FaultKind.PARTITION:
                faults.partition(node)
                _print(f"{node} is cut off from the network.")
            case FaultKind.SLOW:
                speed = 0.5 if speed is None else speed
                faults.slow(node, speed)
                _print(f"{node} runs at {speed:.0%} of its speed.")
            case FaultKind.HEAL:
                faults.heal(node)
                _print(f"{node} is Ready.")
            case FaultKind.APISERVER:
                _print(f"Killing the API server. It starts again in {down_seconds:g} s.")
                sandbox.restart_api_server(down_seconds)
                _print("The API server is ready.")


@app.command()
def down(purge: Annotated[bool, typer.Option("--purge", help="Also delete the files in RTJ_SHARED.")] = False) -> None:
    """Remove the cluster. Files in RTJ_SHARED stay for the next one."""
    with _sandbox() as sandbox:
        was_running = sandbox.is_running
        sandbox.down(purge)
    _print("The sandbox is down." if was_running else f"No sandbox was running in {sandbox.path}.")
    if was_running and sandbox.shared.exists():
        _print(f"Kept the files in {sandbox.shared}; `rtj sandbox down --purge` deletes them.")


@contextlib.contextmanager
def _sandbox() -> Iterator["Sandbox"]:
    """Yield the sandbox that RTJ_SANDBOX_DIR names, and turn its errors into a message and exit code 1."""
    from rtj.sandbox import Sandbox, SandboxError

    try:
        yield Sandbox()
    except SandboxError as error:
        raise _failure(str(error)) from None
    except OSError as error:
        raise _failure(f"The sandbox could not use its files ({error}): check RTJ_SANDBOX_DIR and the disk.") from None


def _seconds(option: str, duration: str) -> float:
    try:
        return parse_duration(duration)
    except ValueError as error:
        raise _failure(f"{option}: {error}.") from None


def _print(message: str, style: str | None = None) -> None:
    from rich.console import Console

    Console(stderr=True).print(message, style=style, markup=False, highlight=False, emoji=False, soft_wrap=True)


def _failure(message: str) -> typer.Exit:
    _print(message, style="red")
    return typer.Exit(1)
