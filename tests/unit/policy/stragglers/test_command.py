import json
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from rtj.cli.main import app
from tests.capped import run_capped

HEADER = "step,rank,node,seconds\n"
FACTORS = {2: 2.5, 6: 1.6, 7: 1.6}
TRACE = HEADER + "".join(
    f"{step},{rank},nœud-{rank},{0.5 * FACTORS.get(rank, 1)}\n" for step in range(997, 1003) for rank in range(8)
)


@pytest.fixture
def run(tmp_path):
    def run(content, *options):
        path = tmp_path / "timings.csv"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return CliRunner().invoke(app, ["stragglers", str(path), *options])

    return run


def test_json(run):
    assert json.loads(run(TRACE, "-o", "json").stdout) == {"suspects": [2], "workload": [6, 7]}


def test_text(run):
    text = run(TRACE).stdout
    assert "Suspect nœud-2: rank 2 runs at 40% of the fastest rank's speed." in text
    assert "The workload: ranks 6 and 7 run at" in text


def test_thresholds(run):
    assert json.loads(run(TRACE, "-o", "json", "--relative-threshold=0.3").stdout) == {"suspects": [], "workload": []}
    assert run(TRACE, "--individual-threshold=70").exit_code == 2


def test_a_rank_that_got_slower_among_sampled_ranks(run):
    rows = (f"{s},{r},n{r // 8},{40 if r == 12 and s > 20 else 20}\n" for s in range(30) for r in range(0, 32, 4))
    assert "Suspect n1: rank 12 runs at 50% of its earlier speed." in run(HEADER + "".join(rows)).stdout


def test_too_short_a_trace_says_so(run):
    assert "too little to judge" in run(HEADER + "1,0,a,1\n1,1,b,9\n").stdout


SAVED = {
    "bom and crlf": TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
    "decimal commas": "sep=;\n" + TRACE.replace(",", ";").replace(".", ","),
    "utf-16 with tabs": TRACE.replace(",", "\t").encode("utf-16"),
    "quoted": re.sub(r"[^,\n]+", lambda cell: f'"{cell[0].replace(".", ",")}"', TRACE),
    "columns": "".join(f"x,{','.join(line.split(',')[::-1])}\n" for line in [HEADER.upper()[:-1], *TRACE.split()[1:]]),
    "title and blank rows": "Timings,,,\n" + TRACE.replace("\n", "\n,,,\n\n"),
    "thousands": re.sub(r"(?m)^1(\d{3})", r'"1,\1"', TRACE),
    "sorted otherwise": HEADER + "\n".join(sorted(TRACE.split()[1:], reverse=True)),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_spreadsheets_file_reads_the_same(run, way):
    assert run(SAVED[way]).stdout == run(TRACE).stdout


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "Can't read"),
        ("", "line 1: expected a header"),
        (b"PK\x03\x04\x00\xff\xfe", "line 1: expected a header"),
        ("step,rank,seconds\n1,0,1\n", "line 1: expected a header with step, rank, node and seconds, but it has no"),
        (HEADER, "line 1: no timings"),
        (HEADER + "\n1,0,a,fast\n", "line 3: seconds must be"),
        (HEADER + "1,0,a,nan\n", "line 2: seconds must be"),
        (HEADER + "1,0,a,-1\n", "line 2: seconds must be"),
        (HEADER + '1,0,a,1.5\n1,1,a,"1,234"\n', "line 3: seconds must be"),
        (HEADER + "1,0.5,a,1\n", "line 2: rank must be"),
        (HEADER + "1,0,,1\n", "line 2: node is empty"),
        (HEADER + "1,0,a\n", "line 2: the header has 4 fields"),
        (HEADER + "1,0,a,1,5\n", "line 2: the header has 4 fields"),
        (HEADER + "1,0,a,1\n1,0,a,2\n", "line 3: rank 0 already has"),
    ],
)
def test_a_bad_file_gets_one_sentence(run, content, message):
    result = run(content)
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert message in result.stderr


def test_a_long_file_takes_a_few_times_its_size_in_memory(tmp_path):
    rows = (f"{s},{r},n{r},{0.02 if r == 2 and s > 5000 else 0.01}\n" for r in range(8) for s in range(10_000))
    (path := tmp_path / "timings.csv").write_text(HEADER + "".join(rows))
    setup = "import pathlib, rtj.cli.stragglers; from rtj.cli.commands import stragglers_command as stragglers"

    said = run_capped(f"stragglers(pathlib.Path({str(path)!r}))", setup=setup, megabytes=16)

    assert "Read 10,000 steps of 8 ranks.\nSuspect n2: rank 2 runs at 50% of its earlier speed." in said


def test_the_policy_is_imported_late_and_needs_no_numpy():
    script = (
        "import sys, rtj.cli.main; assert 'rtj.policy' not in sys.modules;"
        "import rtj.cli.stragglers; assert not {'numpy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
