"""Several ranks share a pod's log."""

from trainer_sidecar.protocol.log_lines import AttemptMarker, parse_marker

SCRIPT = """
import os, sys
rank = os.environ["RANK"]
for number in range(300):
    for part in ("line ", str(number), " of ", rank, "\\n"):
        os.write(1, part.encode())
print(f"[rank{rank}]: as torch writes", file=sys.stderr)
os.write(1, f"unfinished {rank}".encode())
"""


def test_lines_stay_whole_and_all_but_the_first_ranks_are_tagged(start_pod, folder):
    (folder / "train.py").write_text(SCRIPT)
    pod = start_pod("python", "train.py", RTJ_NPROC_PER_NODE="2", RTJ_WARM_START="false", RTJ_TAG_RANKS="true")
    pod.send_desired(node_rank=1, nodes=2)
    pod.train(4)
    pod.send_desired(attempt=None, leave=True)
    pod.exit_code()

    lines = pod.log.splitlines()
    assert AttemptMarker(attempt=4, ranks=2, node_rank=1, is_tagged=True) in map(parse_marker, lines)
    for rank, tag in ((2, ""), (3, "[rank3]: ")):
        expected = [*(f"{tag}line {number} of {rank}" for number in range(300)), f"{tag}unfinished {rank}"]
        assert [line for line in lines if line.endswith(f" {rank}")] == expected
        assert f"[rank{rank}]: as torch writes" in lines


def test_lines_stay_as_they_were_written_unless_tags_are_asked_for(start_pod):
    pod = start_pod("sh", "-c", "echo I am $RANK", RTJ_LAUNCHER="Torch", RTJ_NPROC_PER_NODE="2")
    pod.train()
    assert {"I am 0", "I am 1"} <= set(pod.log.splitlines())
