import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.unit.cli.api_server import job, pod
from tests.unit.cli.conftest import Result
from tests.unit.policy.simulation import Simulation
from tests.waiting import wait_for
from trainer_sidecar.protocol.log_lines import command_marker, ranks_marker

JOBS = "resilienttrainingjobs"


def start(attempt, node_rank, ranks=1):
    return f"rtj: {ranks_marker(attempt, ranks, node_rank, is_warm=True, is_tagged=ranks > 1)}"


def lines_of(result):
    assert result.code == 0, result.err
    return [line for line in result.out.splitlines() if not line.startswith("rtj: ")]


def follow(name):
    """Run `rtj logs -f` as a process. In this one, its watch threads would live on and write to later tests' stderr."""
    command = [sys.executable, "-c", "from rtj.cli.main import main; main()", "logs", name, "-f"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return Result(done.returncode, done.stdout, done.stderr)


def streams(server, name):
    return sum(each.path.endswith(f"/{name}/log") and "follow" in each.query for each in server.requests)


@pytest.fixture
def crashed(server):
    """Rank 1 crashed in attempt 1, and has a new pod since."""
    sim = Simulation.training()
    began = sim.now - 5
    sim.exit(sim.pod(1), 1, "Traceback:\nValueError: \x1b[2Jbad batch")
    sim.reconcile()
    sim.step(3)
    server.put(JOBS, job(status=sim.status))
    server.put("pods", pod("gpt-0-a", 0))
    server.put("pods", pod("gpt-1-b", 1, first_attempt=2))
    server.log("gpt-0-a", began, "pip install", start(1, 0), "loss 1")
    server.log("gpt-0-a", sim.now, start(2, 0), " 10%\r 20%\r", "loss 2")
    server.log("gpt-1-b", sim.now, start(2, 1), "again")
    return sim


def test_the_culprits_last_lines_outlive_its_pod(rtj, crashed):
    evidence = ["| Traceback:", r"| ValueError: \x1b[2Jbad batch"]
    assert lines_of(rtj("logs", "gpt")) == ["pip install", "loss 1", *evidence, " 20%", "loss 2"]
    assert lines_of(rtj("logs", "gpt", "--rank", 1)) == [*evidence, "again"]
    assert lines_of(rtj("logs", "gpt", "--rank", 1, "--attempt", 1)) == evidence
    assert lines_of(rtj("logs", "gpt", "--rank", 0, "--attempt", 1)) == ["pip install", "loss 1"]
    assert lines_of(rtj("logs", "gpt", "--attempt", 2)) == [" 20%", "loss 2"]


def test_the_culprits_last_lines_are_not_repeated_while_its_pod_has_them(server, rtj, crashed):
    server.put("pods", pod("gpt-1-a", 1))
    server.log("gpt-1-a", crashed.now - 9, start(1, 1), "ValueError: bad batch")
    assert lines_of(rtj("logs", "gpt", "--rank", 1)) == ["ValueError: bad batch", "again"]


def test_tail_timestamps_and_all_ranks(rtj, crashed):
    assert rtj("logs", "gpt", "--tail", 1).out == "loss 2\n"
    assert rtj("logs", "gpt", "--tail", 0).out == ""
    assert rtj("logs", "gpt", "--tail", 1, "--timestamps").out.endswith("Z loss 2\n")
    assert {"[rank0]: loss 2", "[rank1]: again"} <= set(lines_of(rtj("logs", "gpt", "--all-ranks")))


@pytest.mark.parametrize(
    ("options", "words"),
    [("--rank 3", "from 0 to 2"), ("--attempt 3", "has had 2 attempts"), ("--rank 0 --all-ranks", "not both")],
)
def test_what_does_not_exist_is_refused(rtj, crashed, options, words):
    result = rtj("logs", "gpt", *options.split())
    assert result.code == 1 and words in result.err


def test_the_other_logs_are_shown_when_one_node_does_not_answer(server, rtj, crashed):
    server.answers["/gpt-1-b/log"] = 500, {"message": "dial tcp: no route to host"}
    result = rtj("logs", "gpt", "--rank", 1)
    assert "node1 does not answer" in result.err and "bad batch" in result.out


def test_ranks_in_one_pod_are_told_apart_by_the_logs_own_count(server, rtj):
    server.put(JOBS, job(status={"attempt": 1}))
    for node_rank in range(2):
        server.put("pods", pod(name := f"gpt-{node_rank}-a", node_rank))
        server.log(name, 10, start(1, node_rank, ranks=2), "first", f"[rank{2 * node_rank + 1}]: second of {name}")
    assert lines_of(rtj("logs", "gpt", "--rank", 2)) == ["first"]
    assert lines_of(rtj("logs", "gpt", "--rank", 3)) == ["second of gpt-1-a"]


@pytest.mark.parametrize("mark", ["attempt 1: starting 2 rank(s) warm as node rank 0", command_marker(1, 0)])
def test_untagged_ranks_are_shown_together_with_a_note(server, rtj, mark):
    server.put(JOBS, job(status={"attempt": 1}, nprocPerNode=2))
    server.put("pods", pod("gpt-0-a", 0))
    server.log("gpt-0-a", 10, f"rtj: {mark}", "anyone's", "[rank0]: torch's own tag")
    assert lines_of(result := rtj("logs", "gpt", "--rank", 1)) == ["anyone's"]
    assert "other ranks' lines" in result.err


def test_a_rank_is_found_across_a_swap_with_few_requests_in_a_large_job(server, rtj):
    server.put(JOBS, job(status={"attempt": 2}, replicas=1000))
    for node_rank in range(1000):
        server.put("pods", pod(f"gpt-{node_rank}-a", {7: 9, 9: 7}.get(node_rank, node_rank)))
    server.log("gpt-7-a", 10, start(1, 7), "7 before", f"killed in mid-line{start(2, 9)}", "9 after")
    server.log("gpt-9-a", 10, start(1, 9), "9 before", start(2, 7), "7 after")
    assert lines_of(rtj("logs", "gpt", "--rank", 7)) == ["7 before", "7 after"]
    assert len(server.requests) < 15
    assert "too many for --all-ranks" in rtj("logs", "gpt", "--all-ranks").err


def test_following_outlasts_a_stalled_watch_and_a_stalled_log_of_the_new_pod(server, tmp_path):
    sim, stalled, out = Simulation.training(), set(), tmp_path / "out"

    def stalls_once(request):
        is_first = bool({"watch", "follow"} & request.query.keys()) and request.path not in stalled
        stalled.update([request.path] * is_first)
        return is_first

    server.stalls = stalls_once
    server.put(JOBS, job(status=sim.status))
    code = "from rtj.cli import jobs, main; jobs.RENEW_SECONDS = 0.2; main.main()"
    with out.open("w") as file, subprocess.Popen([sys.executable, "-c", code, "logs", "gpt", "-f"], stdout=file) as rtj:
        try:
            wait_for(lambda: any(path.endswith("/pods") for path in stalled), "the watch")
            server.put("pods", pod("gpt-0-b", 0))
            server.log("gpt-0-b", sim.now, start(1, 0), "one")
            wait_for(lambda: streams(server, "gpt-0-b") >= 3, "a quiet stream to be renewed")
            server.log("gpt-0-b", sim.now + 0.5, "two")
            wait_for(lambda: "two" in out.read_text(), "the new pod's lines")
        finally:
            rtj.kill()
    assert out.read_text().splitlines()[1:] == ["one", "two"]


def test_following_survives_a_broken_connection_and_a_replaced_pod(server):
    sim = Simulation.training()
    server.put(JOBS, job(status=sim.status))
    server.put("pods", pod("gpt-0-a", 0))
    server.log("gpt-0-a", sim.now - 9, start(1, 0), "one")
    with ThreadPoolExecutor() as pool:
        result = pool.submit(follow, "gpt")
        try:
            wait_for(lambda: streams(server, "gpt-0-a") == 1)
            server.cut_streams()
            server.log("gpt-0-a", sim.now - 8.5, "two")
            wait_for(lambda: streams(server, "gpt-0-a") >= 2)
            server.put("pods", pod("gpt-0-b", 0, first_attempt=2, state="waiting"))
            server.log("gpt-0-b", sim.now, start(2, 0), "three")
            server.put("pods", pod("gpt-0-a", 0, state="terminated"))
            server.put("pods", pod("gpt-0-b", 0, first_attempt=2, state="terminated"))
        finally:
            sim.finish()
            server.put(JOBS, job(status=sim.status))
    assert sorted(lines_of(result.result())) == ["one", "three", "two"]
    assert "gpt succeeded" in result.result().err
