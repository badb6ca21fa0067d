"""What is made of a rank's Python stack."""

import pytest

from trainer_sidecar.protocol import stacks
from trainer_sidecar.protocol.stacks import Frame


def test_a_long_stack_keeps_its_innermost_frame_and_the_scripts():
    library = [Frame(f"/opt/lib/python3.12/site-packages/torch/{'x' * 50}.py", n, "call", "y" * 99) for n in range(40)]
    frames = [Frame("<string>", 1, "<module>"), Frame("/app/train.py", 7, "main", "model(batch)"), *library]

    text = stacks.render(frames)

    assert len(text) <= stacks.MAX_CHARACTERS
    assert text.startswith('  File "/app/train.py", line 7, in main\n    model(batch)\n')
    assert text.endswith("line 39, in call\n")


@pytest.mark.parametrize(("source", "waits"), [("work.wait()", True), ("os.wait()", False), ("time.sleep(9)", False)])
def test_a_native_wait_is_a_wait_for_a_peer(source, waits):
    assert stacks.is_waiting([Frame("train.py", 1, "main", source)], has_peers=True) == waits


def test_inductors_generated_code_is_not_taken_for_the_scripts():
    library = [Frame(f"/opt/site-packages/torch/{'x' * 90}.py", line, "call") for line in range(30)]
    generated = [Frame("/tmp/torchinductor_root/ab/cab.py", 1, "call"), Frame("<string>", 5, "launcher")]
    assert "train.py" in stacks.render([Frame("/app/train.py", 7, "main"), *library, *generated, library[0]])
