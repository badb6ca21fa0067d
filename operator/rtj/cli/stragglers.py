"""`rtj stragglers`: the straggler policy, over recorded timings."""

import enum
from pathlib import Path
from typing import Annotated

import typer


class Output(enum.StrEnum):
    TEXT = "text"
    JSON = "json"


def _score(value: float) -> float:
    if not 0 <= value <= 1:
        raise typer.BadParameter("it must be from 0 to 1.")
    return value


def stragglers(
    file: Annotated[Path, typer.Argument(help="A CSV file with the columns step, rank, node and seconds.")],
    output: Annotated[Output, typer.Option("--output", "-o", help="The format.")] = Output.TEXT,
    relative_threshold: Annotated[
        float, typer.Option(callback=_score, help="Slow is under this share of the fastest rank's speed. 0 is off.")
    ] = 0.7,
    individual_threshold: Annotated[
        float, typer.Option(callback=_score, help="Slow is under this share of the rank's earlier speed. 0 is off.")
    ] = 0.7,
) -> None:
    """Find the slow ranks in recorded compute times, and say whether the node or the workload is the cause."""
    from rtj.cli import timings, verdicts
    from rtj.policy.assessment import Thresholds
    from rtj.policy.stragglers.detector import replay

    try:
        steps = timings.read_steps(file)
    except timings.BadTimingsError as error:
        typer.echo(error, err=True)
        raise typer.Exit(1) from None
    verdict = replay(steps, Thresholds(relative_threshold, individual_threshold))
    typer.echo(verdicts.as_json(verdict) if output is Output.JSON else verdicts.as_text(verdict, steps))
