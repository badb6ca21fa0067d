import shlex

import pytest

from trainer_sidecar.protocol.telemetry_file import RankCertainty
from trainer_sidecar.supervisor.stop_targets import Candidate, choose


def tree(*lines):
    """Each line is a parent's pid, then marks (h: a handler, i: imported torch, t: trains), then a command line."""
    for pid, line in enumerate(lines, start=1):
        parent, marks, *argv = shlex.split(line)
        evidence = (
            RankCertainty.TRAINS if "t" in marks else RankCertainty.IMPORTED if "i" in marks else RankCertainty.NONE
        )
        yield Candidate(pid, int(parent), tuple(argv), argv[0] == "python", "h" in marks, evidence)


SPAWNED = "python -c 'from multiprocessing.spawn import spawn_main'"
TRACKER = "python -c 'from multiprocessing.resource_tracker import main'"


@pytest.mark.parametrize(
    ("lines", "chosen"),
    [
        (["0 h python conda run python a.py", "1 - bash /tmp/x", "2 h python a.py", "3 h python a.py"], [3]),
        (["0 h python conda run python a.py", "1 t python a.py"], [2]),
        (["0 h uv run a.py", "1 - python a.py"], [2]),
        (["0 hi python torchrun a.py", "1 t python -u a.py", "1 ht python -u a.py", "2 h python -u a.py"], [2, 3]),
        (["0 hi python launch.py", "1 ht python a.py"], [2]),
        (["0 i python a.py", f"1 - {TRACKER}", f"1 ht {SPAWNED}", f"1 ht {SPAWNED}"], [3, 4]),
        (["0 hi python a.py", f"1 t {SPAWNED}", f"1 t {SPAWNED}"], [1]),
        (["0 ht python a.py", "1 ht python a.py"], [1, 2]),
        (["0 i python a.py", f"1 h {SPAWNED}", "1 h python -m wandb service"], [1]),
        (["0 h bash run.sh", "1 h ./train", "1 - tee log"], [2]),
        (["0 - sh -c x", "1 - sleep 9"], []),
    ],
    ids=[
        "conda run",
        "no handler below a wrapper",
        "uv run",
        "torchrun",
        "a launcher with torch",
        "mp.spawn",
        "mp.spawn with the only handler",
        "Lightning",
        "helpers",
        "no Python",
        "no script",
    ],
)
def test_who_gets_the_stop_signal(lines, chosen):
    assert choose(list(tree(*lines))) == chosen
