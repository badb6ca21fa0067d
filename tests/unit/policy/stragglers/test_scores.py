import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.stragglers.synthetic import is_low
from rtj.policy.assessment import Thresholds
from rtj.policy.stragglers.scorer import KernelScorer, SectionScore, SectionScorer
from tests.waiting import PATIENCE
from trainer_sidecar.protocol.timings import Kernel

NVRX = Path(sys.prefix) / "nvrx"


@pytest.mark.skipif(not NVRX.exists(), reason="`make test` installs NVRx")
def test_the_real_report_generator_gives_the_same_scores(tmp_path):
    draw = random.Random(0).uniform
    reports = [[{name: draw(0.1, 0.2) for name in ("data", "forward")} for _ in range(3)] for _ in range(6)]
    reports[2][1]["logging"], reports[4][1]["logging"] = 0.01, 0.03
    del reports[3][0]["data"]
    output = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("nvrx_reports.py"), tmp_path / "store"],
        input=json.dumps(reports),
        env=os.environ | {"PYTHONPATH": str(NVRX), "GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=2 * PATIENCE,
    )

    scorer, kernel_scorer = SectionScorer(), KernelScorer()
    for medians, theirs in zip(reports, map(json.loads, output.splitlines()), strict=True):
        scores = scorer.score(dict(enumerate(medians)))
        ours = {(rank, section): score for rank, own in scores.items() for section, score in own.items()}
        for kind in ("relative", "individual"):
            expected = {
                (int(rank), section): score
                for section, by_rank in theirs[kind].items()
                for rank, score in by_rank.items()
                if not math.isnan(score)
            }
            assert {key: each for key in ours if (each := getattr(ours[key], kind))} == pytest.approx(expected)
        assert {key for key in ours if is_low(ours[key], Thresholds())} == set(map(tuple, theirs["low"]))

        kernels = [[Kernel(name, seconds, seconds * len(name)) for name, seconds in own.items()] for own in medians]
        gpu = kernel_scorer.score(dict(enumerate(kernels)))
        for kind, expected in zip(("relative", "individual"), theirs["gpu"], strict=True):
            assert {str(rank): getattr(score, kind) for rank, score in gpu.items()} == pytest.approx(expected)


def test_a_section_that_takes_no_time_scores_one():
    assert SectionScorer().score({0: {"data": 0.0}}) == {0: {"data": SectionScore(1, 1)}}
