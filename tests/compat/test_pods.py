"""The tests of the code that runs under the training image's Python, on the oldest and the newest."""

import os

import pytest

from tests.compat.environments import ENVIRONMENTS, conda_python, has_torch
from tests.packages import REPOSITORY, run

NEED_THE_OPERATOR = ("injected", "rerun", "script_launching", "stalls")
WITH_TORCH = (
    *(
        f"tests/unit/{name}"
        for name in ("checkpoint", "distributed", "protocol", "supervisor", "telemetry", "training")
    ),
    *(f"tests/integration/{name}" for name in ("supervisor", "telemetry", "training")),
    *(f"--ignore=tests/integration/supervisor/test_{name}.py" for name in NEED_THE_OPERATOR),
)
NOT_ON_THE_OLDEST = (
    # Over gloo, its FSDP2 adds gradients up where it should average them.
    "training/test_resizing.py::test_four_two_and_four_ranks_end_with_the_weights_of_a_fixed_size[fsdp]",
    "training/test_stopping.py::test_voting_leaves_no_pile_of_keys_in_the_store",  # its store can't list them
)
WITHOUT_TORCH = (
    "tests/unit/protocol",
    "tests/unit/test_procfs.py",
    "tests/unit/supervisor",
    "tests/integration/supervisor/test_output.py",
    "tests/integration/supervisor/test_ranks.py",
    "--ignore=tests/unit/supervisor/test_torchrun_options.py",
    "--deselect=tests/unit/protocol/test_limits.py::test_what_other_ranks_send",
    "--deselect=tests/integration/supervisor/test_ranks.py::test_a_shell_can_not_hide_a_crash_in_training",
)
# conda's OpenMP runtime registers each process in /dev/shm, by pid. A rank killed just then leaves a blank file.
# The next process with that pid would take the file for a second runtime, and abort.
ENV = os.environ | {"KMP_DUPLICATE_LIB_OK": "TRUE"}


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_the_pods_code(name: str) -> None:
    python = conda_python(name)
    tests = WITH_TORCH if has_torch(name) else WITHOUT_TORCH
    if name == "oldest":
        tests += tuple(f"--deselect=tests/integration/{test}" for test in NOT_ON_THE_OLDEST)

    run(python, "-I", "tests/compat/import_all.py", REPOSITORY, cwd=REPOSITORY, env=ENV)
    options = ("-q", "--tb=short", "--durations=10", "-p", "no:cacheprovider", "-m", "not slow")
    print(run(python, "-m", "pytest", *options, *tests, cwd=REPOSITORY, env=ENV))
