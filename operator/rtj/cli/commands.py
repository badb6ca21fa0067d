"""The options and help of each top-level command. `main` registers these functions, and their docstrings are the help.

Each function imports the module that does its work only when it runs. Those modules import pydantic and the Kubernetes
client, which would make `rtj --help` and shell completion several times slower.
"""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from rtj.cli.options import AllNamespaces, Context, Format, JobName, Kubeconfig, Namespace, OptionalJobName, Output
from rtj.errors import RtjError

if TYPE_CHECKING:
    from rtj.cli.actions import JobHandle


_WAIT_SPELLINGS = {"--wait=true": "--wait", "--wait=false": "--no-wait"}
_DEFAULT_TIMEOUT = "10m"


class WaitingCommand(TyperCommand):
    """A command with `--wait`. It also accepts kubectl's spellings `--wait=true` and `--wait=false`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, [_WAIT_SPELLINGS.get(each.lower(), each) for each in args])


Wait = Annotated[bool, typer.Option("--wait/--no-wait", help="Wait until it is done. --wait=false is --no-wait.")]
Timeout = Annotated[str, typer.Option(metavar="DURATION", help="How long to wait, such as 90s or 1h. 0 has no limit.")]


def status_command(
    job: OptionalJobName = None,
    watch: Annotated[
        bool, typer.Option("--watch", "-w", help="Update until the job ends; exit 1 if it fails.")
    ] = False,
    full: Annotated[bool, typer.Option("--full", help="Show every incident, with all its evidence.")] = False,
    fmt: Output = Format.TEXT,
    all_namespaces: AllNamespaces = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Show how a job is doing and what went wrong, or list the jobs.

    For each incident: what happened, whose fault it was, what rtj did, and what it cost.
    """
    from rtj.cli import jobs, status
    from rtj.kube import sync_client

    cluster = sync_client.connect(namespace, context, kubeconfig)
    if job is None:
        status.show_list(cluster, all_namespaces, fmt, watch)
        return
    if all_namespaces:
        cluster.namespace = jobs.namespace_of(cluster, job)
    if not watch:
        status.show_job(cluster, job, fmt, full)
    elif not status.show_until_finished(cluster, job, fmt, full):
        raise typer.Exit(1)


def logs_command(
    job: JobName,
    rank: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show this rank instead of rank 0.")] = None,
    all_ranks: Annotated[bool, typer.Option("--all-ranks", help="Every rank, in a job of up to 32 pods.")] = False,
    attempt: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only this attempt; the first is 1.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stream until the job or attempt ends.")] = False,
    tail: Annotated[int, typer.Option(min=-1, metavar="N", show_default=False, help="Only the last N lines.")] = -1,
    timestamps: Annotated[bool, typer.Option("--timestamps", help="Begin each line with its time.")] = False,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Print a job's output, across restarts and replaced pods.

    Each incident appears where it happened, with the culprit's last lines, even after that pod is gone.
    """
    from rtj.cli import logs
    from rtj.kube import sync_client
    from rtj.report.log_filter import LogQuery

    if all_ranks and rank is not None:
        raise RtjError("Pass either --rank or --all-ranks, not both.")
    query = LogQuery(None if all_ranks else rank or 0, attempt, every_culprit=rank is None, timestamps=timestamps)
    logs.show(sync_client.connect(namespace, context, kubeconfig), job, query, tail, follow)


def report_command(
    job: JobName,
    file: Annotated[
        str | None,
        typer.Option(
            "--file",
            metavar="PATH",
            help="A file, a folder, or - for stdout. By default JOB-report.html, in this folder.",
        ),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Write a job's whole run as one HTML page.

    It shows what happened, whose fault it was, and what it cost.
    """
    from rtj.cli import report
    from rtj.kube import sync_client

    report.write(sync_client.connect(namespace, context, kubeconfig), job, file)


def checkpoint_command(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _DEFAULT_TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save a checkpoint now, and keep training."""
    from rtj.cli import actions

    actions.checkpoint(_job_handle(job, timeout, namespace, context, kubeconfig), wait)


def restart_command(
    job: JobName,
    now: Annotated[bool, typer.Option("--now", help="Kill the ranks at once, without saving.")] = False,
    wait: Wait = True,
    timeout: Timeout = _DEFAULT_TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save, then restart the ranks in the same pods.

    The restart does not count against backoffLimit.
    """
    from rtj.cli import actions

    actions.restart(_job_handle(job, timeout, namespace, context, kubeconfig), now, wait)


def suspend_command(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _DEFAULT_TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Save, then delete the job's pods until it is resumed."""
    from rtj.cli import actions

    actions.suspend(_job_handle(job, timeout, namespace, context, kubeconfig), wait)


def resume_command(
    job: JobName,
    wait: Wait = True,
    timeout: Timeout = _DEFAULT_TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Resume a suspended job."""
    from rtj.cli import actions

    actions.resume(_job_handle(job, timeout, namespace, context, kubeconfig), wait)


def profile_command(
    job: JobName,
    rank: Annotated[
        list[str] | None,
        typer.Option(metavar="RANKS", help="Such as 3, 0,8 or '1*'. It can be repeated.", show_default="0"),
    ] = None,
    steps: Annotated[int, typer.Option(min=1, help="How many steps to capture.")] = 3,
    start: Annotated[
        int | None, typer.Option(min=1, help="The first step to capture.", show_default="a few seconds from now")
    ] = None,
    path: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where the pods write the traces.", show_default="as in the job's spec"),
    ] = None,
    wait: Wait = True,
    timeout: Timeout = _DEFAULT_TIMEOUT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Trace a few steps of a running job.

    It prints where the traces are.
    """
    from rtj.cli import profile

    options = profile.ProfileOptions(profile.parse_ranks(rank or ["0"]), steps, start, path)
    profile.capture(_job_handle(job, timeout, namespace, context, kubeconfig), options, wait)


nodes_app = typer.Typer(help="List the nodes that jobs avoid, or release one.")


@nodes_app.callback(invoke_without_command=True)
def nodes_command(
    ctx: typer.Context,
    all_namespaces: AllNamespaces = False,
    fmt: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    if ctx.invoked_subcommand is None:
        from rtj.cli import nodes
        from rtj.kube import sync_client

        nodes.show(sync_client.connect(namespace, context, kubeconfig), all_namespaces, fmt)


@nodes_app.command("release")
def release_command(
    node: Annotated[str, typer.Argument(metavar="NODE", help="NAME or node/NAME.")],
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """End a node's quarantine for the jobs of one namespace."""
    from rtj.cli import nodes
    from rtj.kube import sync_client

    cluster = sync_client.connect(namespace, context, kubeconfig)
    nodes.release(cluster, node.removeprefix("node/").removeprefix("nodes/"))


def doctor_command(
    files: Annotated[
        list[str] | None,
        typer.Option("--filename", "-f", metavar="FILE", help="A manifest, a folder of them, or - for standard input."),
    ] = None,
    fmt: Output = Format.TEXT,
    namespace: Namespace = None,
    context: Context = None,
    kubeconfig: Kubeconfig = None,
) -> None:
    """Check the installation, and whether a manifest would run.

    It changes nothing in the cluster.
    """
    from rtj.cli import output
    from rtj.cli.doctor import cluster, manifests, results
    from rtj.kube import sync_client

    manifest = manifests.read(files) if files else None
    sections = cluster.run_checks(sync_client.connect(namespace, context, kubeconfig), manifest, namespace)
    if fmt is Format.TEXT:
        output.print_lines(results.lines_of(sections))
    else:
        output.dump(results.to_json(sections), fmt)
    if results.number_of(sections, results.CheckOutcome.FAILED):
        raise typer.Exit(1)


def convert_command(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="YAML or JSON manifests, or - for standard input.")
    ],
) -> None:
    """Convert other operators' jobs to ResilientTrainingJobs.

    It reads PyTorchJob, MPIJob, TrainJob, JobSet and HyperPodPyTorchJob, and prints other documents unchanged. A field
    that can't be converted gets a warning on stderr. A TrainJob's runtime may be in any of the files.
    """
    from rtj.cli import convert

    convert.print_converted(files)


class StragglersFormat(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def _check_score(value: float) -> float:
    if not 0 <= value <= 1:
        raise typer.BadParameter("it must be from 0 to 1.")
    return value


def stragglers_command(
    file: Annotated[Path, typer.Argument(help="A CSV file with the columns step, rank, node and seconds.")],
    output: Annotated[StragglersFormat, typer.Option("--output", "-o", help="The format.")] = StragglersFormat.TEXT,
    relative_threshold: Annotated[
        float,
        typer.Option(callback=_check_score, help="A rank is slow below this share of the fastest's speed. 0 is off."),
    ] = 0.7,
    individual_threshold: Annotated[
        float,
        typer.Option(callback=_check_score, help="A rank is slow below this share of its earlier speed. 0 is off."),
    ] = 0.7,
) -> None:
    """Find the slow ranks in recorded compute times.

    For each, it says whether the node or the workload is the cause.
    """
    from rtj.cli import stragglers
    from rtj.policy.assessment import Thresholds
    from rtj.policy.stragglers.detector import replay

    try:
        steps = stragglers.read_steps(file)
    except stragglers.BadTimingsError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    verdict = replay(steps, Thresholds(relative_threshold, individual_threshold))
    typer.echo(stragglers.as_json(verdict) if output is StragglersFormat.JSON else stragglers.as_text(verdict, steps))


def demo_command() -> None:
    """Train a small GPT through three faults, on a new sandbox."""
    from rtj.cli import shipped

    shipped.exec_demo()


def files_command(
    path: Annotated[str, typer.Argument(help="Such as charts/rtj, crds or examples/gpt/job.yaml.")] = ".",
) -> None:
    """Print where the chart, the CRDs and the examples are."""
    from rtj.cli import shipped

    shipped.print_path(path)


def version_command() -> None:
    """Print this command's version."""
    from importlib import metadata

    from rtj.cli import output

    output.stdout(f"rtj {metadata.version('rtj')}")


def _job_handle(
    job: str, timeout: str, namespace: str | None, context: str | None, kubeconfig: str | None
) -> "JobHandle":
    from rtj.cli.actions import JobHandle, parse_timeout
    from rtj.kube import sync_client

    seconds = parse_timeout(timeout)
    return JobHandle(sync_client.connect(namespace, context, kubeconfig), job, seconds)
