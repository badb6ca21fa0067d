"""Times a restart, from a killed rank to the next finished step, and splits the time into its parts."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import mean

from benchmarks.gpu.jobs import ENV, PATIENCE, new_journal, under_rtj
from tests.gpu.journal import Journal, under_torchrun
from tests.rig.rig import Rig
from tests.waiting import wait_for
from trainer_sidecar.protocol.pod import HealthVerdict

RANKS = 2
_SAVE_AT = 2
# Each part, and the note of the script's at which it ends.
_PARTS = {
    "launch": "started",
    "imports": "imported",
    "context": "context",
    "nccl": "joined",
    "model": "built",
    "loading": "loaded",
    "first_step": "step",  # with compilation
}

Seconds = dict[str, float]


def compare(arguments: Sequence[str], kills: int) -> dict[str, object]:
    theirs, ours = _under_torchrun(arguments, kills), _under_rtj(arguments, kills)
    ratio = mean(each["total"] for each in ours) / mean(each["total"] for each in theirs)
    return {"rtj": ours, "torchrun": theirs, "ratio": round(ratio, 3)}


def _under_torchrun(arguments: Sequence[str], kills: int) -> list[Seconds]:
    with (
        new_journal() as journal,
        under_torchrun(journal.folder, RANKS, [*arguments, "--save-at", _SAVE_AT], ENV, restarts=kills) as torchrun,
    ):

        def await_steps(attempt: int, count: int) -> None:
            def have_come() -> bool:
                assert torchrun.poll() is None, "torchrun has ended"
                return all(len(journal.of("step", rank, attempt)) >= count for rank in range(RANKS))

            wait_for(have_come, f"the steps of attempt {attempt}", PATIENCE, pause=0.05)

        for attempt in range(1, kills + 1):
            await_steps(attempt, 2)  # the second note follows the save
            journal.cause("kill", 1)
        await_steps(kills + 1, 1)
        return [_parts(journal, attempt) for attempt in range(1, kills + 1)]


def _under_rtj(arguments: Sequence[str], kills: int) -> list[Seconds]:
    with new_journal() as journal, under_rtj(journal, RANKS, arguments) as job:
        for attempt in range(1, kills + 1):
            job.wait(lambda: _is_settled(job, attempt), "a snapshot", attempt - 1, PATIENCE)  # noqa: B023
            journal.cause("kill", 1)
        job.wait(lambda: all(journal.of("step", rank, kills + 1) for rank in range(RANKS)), "a step", kills, PATIENCE)
        return [_with_preflight(_parts(journal, attempt), job, attempt) for attempt in range(1, kills + 1)]


def _is_settled(job: Rig, attempt: int) -> bool:
    """Return whether the job has a checkpoint and a newer snapshot, as it does for nearly all of a long run."""
    run = job.run
    if not (run and run.attempt == attempt and run.progress and run.progress.saved_step):
        return False
    steps = [copy.header.snapshot_id.step for copy in job.snapshots()]
    return any(step > run.progress.saved_step and steps.count(step) == RANKS for step in steps)


def _parts(journal: Journal, attempt: int) -> Seconds:
    """Each part ends when the slower rank is through it. The counts of compiled graphs and breaks come along."""
    ends = [max(journal.of(note, rank, attempt + 1)[0]["time"] for rank in range(RANKS)) for note in _PARTS.values()]
    times = [journal.of("fault", 1, attempt)[0]["time"], *ends]
    parts = {name: round(end - start, 2) for name, (start, end) in zip(_PARTS, pairwise(times), strict=True)}
    compilations = journal.of("step", attempt=attempt)[-1]["compilations"]  # up to the kill
    return {"total": round(times[-1] - times[0], 2), **parts, **compilations}


def _with_preflight(parts: Seconds, job: Rig, attempt: int) -> Seconds:
    reports = [(at, report) for at, report in job.node(0).reports if report.run and report.run.attempt == attempt + 1]
    checking = [at for at, report in reports if report.health.verdict is HealthVerdict.CHECKING]
    began = next(report.run.started_at for _, report in reports if report.run.started_at)
    preflight = round(began - checking[0], 2) if checking else 0.0
    return {**parts, "launch": round(parts["launch"] - preflight, 2), "preflight": preflight}
