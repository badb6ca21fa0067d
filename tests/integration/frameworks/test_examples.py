"""The examples, each in two pods with real supervisors."""

import re
import signal
from pathlib import Path

import pytest

from tests.integration.frameworks.fork_server import OFFLINE
from tests.integration.supervisor.conftest import folder, start_pod  # noqa: F401
from tests.waiting import wait_for
from trainer_sidecar.protocol.pod import CheckpointConfig
from trainer_sidecar.protocol.timings import Scores

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize("example", ["lightning", "huggingface"])
def test_an_example_is_timed_logs_scores_and_saves_when_its_second_pod_is_ended(example, start_pod, folder):  # noqa: F811
    command = ("python", EXAMPLES / example / "train.py", "--steps=100000", "--log-every=1", "--pace=0.01")
    pods = first, second = [start_pod(*command, OMP_NUM_THREADS="1", **OFFLINE) for _ in range(2)]
    for node_rank, pod in enumerate(pods):
        pod.send_desired(
            node_rank=node_rank, nodes=2, checkpointing=CheckpointConfig(str(folder / "saved")), report_seconds=0.2
        )
    first.begin(1)
    second.send_desired(attempt=first.desired.attempt)
    second.wait(lambda report: report.run and report.run.timings, "timings")
    first.send_desired(scores=Scores(attempt=1, number=1))
    wait_for(lambda: re.search(r"step \d+ stragglers/suspects=0", first.log), "the scores")
    assert first.report.run.progress.saves_on_stop

    second.process.send_signal(signal.SIGTERM)

    runs = [pod.wait_until_ranks_end() for pod in pods]
    printed = [int(step) for step in re.findall(r"^step (\d+) loss=", first.log, re.MULTILINE)]
    assert printed == list(range(1, len(printed) + 1))
    for run in runs:
        assert (run.failures, run.progress.saved_step, run.progress.stopped_step) == ((), len(printed), len(printed))
    assert "finished after" not in first.log
