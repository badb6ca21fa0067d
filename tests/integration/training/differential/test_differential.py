"""Scripts end with the same bits in a plain loop, and under `Training` with faults. Those that can't are refused.

Each launch of the ranks is one start of all of a seed's cases, so no start shares a process with the one before it.
To try some cases alone, give their numbers: RTJ_TEST_CASES=3,17.
"""

import json
import os
import shutil
import warnings

import pytest
import torch.distributed as dist

from tests.integration.training.differential.cases import FAULTS, FLAWS, cases_from
from tests.integration.training.differential.ingredients import RANKS
from tests.integration.training.differential.script import run_plainly, run_with_rtj
from tests.integration.training.ranks import Attempt
from tests.waiting import wait_for

DEPTH = int(os.environ.get("RTJ_TEST_DEPTH", "1"))
SEEDS = [*range(DEPTH), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(DEPTH, DEPTH + 4))]
FIRST_STEPS = 3


def start_each(cases, root, start):
    warnings.simplefilter("ignore")
    for number, case in cases.items():
        folder = root / str(number)
        told = run_with_rtj(case, folder, case.faults[start] if start < FAULTS else None)
        if start == 0 and not case.flaw:
            told["plain"] = run_plainly(case)["outcome"]
        (folder / f"told-{start}-{dist.get_rank()}").write_text(json.dumps(told))
        dist.barrier()


def launch(cases, root, start):
    """Return each rank's result, by case."""

    def files_of(number):
        return [root / str(number) / f"told-{start}-{rank}" for rank in range(RANKS)]

    with Attempt(start_each, RANKS, {"cases": cases, "root": root, "start": start}) as attempt:
        for number, case in cases.items():
            paths = files_of(number)
            wait_for(
                lambda paths=paths: all(path.exists() for path in paths) or any(p.exitcode for p in attempt.processes),
                f"start {start} of case {number}, {case}",
                pause=0.05,
            )
            if not all(path.exists() for path in paths):
                break
        else:
            attempt.wait()
    assert attempt.exit_codes == [0] * RANKS, (start, number, case, attempt.errors)
    return {number: [json.loads(path.read_text()) for path in files_of(number)] for number in cases}


def lose_memory(folder, source, seed):
    for rank in {"memory": [], "peer": [seed % RANKS], "storage": range(RANKS)}[source]:
        shutil.rmtree(folder / f"pod-{rank}", ignore_errors=True)


def complaint_of(case, start, told, plain):
    """About one start of one rank."""
    if case.flaw:
        is_refused = FLAWS[case.flaw] in told.get("error", "") and told.get("last step", 0) < FIRST_STEPS
        return None if is_refused else f"is not refused in its first steps: {told}"
    if "error" in told:
        return f"fails in start {start}: {told['error']}"
    if told["first step"] != (due := case.faults[start - 1].resumes_at if start else 0):
        return f"resumes at step {told['first step']} instead of {due}"
    if start == FAULTS and (differing := [name for name in plain if told["outcome"][name] != plain[name]]):
        return f"ends with other {', '.join(differing)}"
    return None


@pytest.mark.parametrize("seed", SEEDS)
def test_a_script_with_faults_ends_as_its_plain_loop_does_or_is_refused_at_its_start(tmp_path, seed):
    cases = dict(enumerate(cases_from(seed)))
    if chosen := os.environ.get("RTJ_TEST_CASES"):
        cases = {int(number): cases[int(number)] for number in chosen.split(",")}
    for number in cases:
        (tmp_path / str(number)).mkdir()

    plain, complaints = {}, []
    for start in range(FAULTS + 1):
        for number, ranks in launch(cases, tmp_path, start).items():
            case = cases[number]
            plain.setdefault(number, [told.get("plain") for told in ranks])
            found = (complaint_of(case, start, *each) for each in zip(ranks, plain[number], strict=True))
            if complaint := next(filter(None, found), None):
                complaints.append(f"Case {number} {complaint}\n    {case}")
            if complaint or case.flaw:
                del cases[number]
            elif start < FAULTS:
                lose_memory(tmp_path / str(number), case.faults[start].source, case.seed)

    assert not complaints, "\n".join(complaints)
