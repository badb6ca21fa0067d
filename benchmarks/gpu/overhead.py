"""What rtj costs one rank without faults, by the GPU's own clock.

Steps are compared from when the first save is over, for a whole number of snapshots. That save is then charged at the
rate at which rtj goes on to save.
"""

from collections.abc import Sequence
from statistics import mean, median

from benchmarks.gpu.jobs import ENV, PATIENCE, new_journal, under_rtj
from tests.gpu.journal import under_torchrun
from trainer_sidecar.training.checkpointer import seconds_between_saves

_WARM_UP_STEPS = 8


def compare(arguments: Sequence[object], steps: int, pairs: int) -> dict[str, object]:
    """The order within a pair alternates, so that a GPU that warms up favours neither."""
    arguments, results = [*arguments, "--steps", steps], []
    for pair in range(pairs):
        if pair % 2:
            ours, plain = _under_rtj(arguments), _under_torchrun(arguments)
        else:
            plain, ours = _under_torchrun(arguments), _under_rtj(arguments)
        results.append(_cost(ours, plain))
    return {"percent": round(mean(each["percent"] for each in results), 2), "pairs": results}


def _under_torchrun(arguments: Sequence[object]) -> dict:
    with new_journal() as journal:
        with under_torchrun(journal.folder, 1, arguments, ENV) as torchrun:
            assert torchrun.wait(PATIENCE) == 0
        return journal.of("finished")[0]


def _under_rtj(arguments: Sequence[object]) -> dict:
    with new_journal() as journal, under_rtj(journal, 1, arguments) as job:
        job.wait(lambda: job.status.is_over, "the end", 0, PATIENCE)
        assert (job.status.phase, job.warnings) == ("Succeeded", {})
        [node], [finished] = job.nodes.values(), journal.of("finished")
        progresses = [report.run.progress for _, report in node.reports if report.run and report.run.progress]
        saved = next(progress for progress in progresses if progress.saved_step)
        return finished | {
            "saved_step": saved.saved_step,
            "save_ended_by": saved.latest.step,
            "pace": progresses[-1].snapshot_steps,
            "fault_seconds": node.supervisor.desired.checkpointing.fault_seconds,
        }


def _cost(ours: dict, plain: dict) -> dict[str, object]:
    """`step_seconds[n - 1]` is from the end of step n to the end of the next, so it has the save or snapshot of n."""
    seconds, plain_seconds, pace = ours["step_seconds"], plain["step_seconds"], ours["pace"]
    print(*map(_in_milliseconds, (seconds, plain_seconds)), sep="\n", flush=True)
    cycles = (len(seconds) - max(ours["save_ended_by"], _WARM_UP_STEPS)) // pace
    assert cycles > 0, f"too few steps for snapshots {pace} apart, after a save up to step {ours['save_ended_by']}"
    window = slice(-cycles * pace, None)
    step, plain_step = mean(seconds[window]), mean(plain_seconds[window])
    delays = [each - step for each in seconds[ours["saved_step"] - 1 : ours["save_ended_by"]]]
    save, interval = sum(delays), seconds_between_saves(None, max(delays[0], 0.0), ours["fault_seconds"])
    return {
        "percent": round(100 * (step / plain_step - 1 + save / interval), 2),
        "steps_percent": round(100 * (step / plain_step - 1), 2),
        "median_step_percent": round(100 * (median(seconds[window]) / median(plain_seconds[window]) - 1), 2),
        "saves_percent": round(100 * save / interval, 2),
        "plain_step_seconds": round(plain_step, 4),
        "steps_compared": cycles * pace,
        "steps_between_snapshots": pace,
        "save_seconds": round(save, 2),
        "seconds_between_saves": round(interval),
        "step_milliseconds": {"rtj": _in_milliseconds(seconds), "torchrun": _in_milliseconds(plain_seconds)},
    }


def _in_milliseconds(seconds: Sequence[float]) -> str:
    return " ".join(f"{1000 * each:.1f}" for each in seconds)
