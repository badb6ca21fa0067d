"""A forked rank must behave as a fresh one does."""

import bz2
import gzip
import json
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.integration.supervisor.pod import read_pid
from trainer_sidecar.supervisor.processes import TEARDOWN_SECONDS

DESCRIBES_ITSELF = """
import sys
warm = "torch" in sys.modules
import atexit, json, os, random, signal, threading, time
import __main__, numpy, torch

def late():
    time.sleep(0.1)
    facts["thread"] = "joined"

facts = dict(
    argv=sys.argv, path=sys.path[0], name=__name__, file=__file__, package=__package__, main=__main__.late is late,
    globals=sorted(globals()), cmdline=open("/proc/self/cmdline").read().strip("\\0").split("\\0")[1:],
    sigchld=str(signal.getsignal(signal.SIGCHLD)), threads=torch.get_num_threads(),
    files=len(os.listdir("/proc/self/fd")) - 3 * ("RTJ_ATTEMPT" in os.environ),  # without rtj's own files
)
draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
unclosed = open("out.json", "w")
atexit.register(lambda: json.dump(dict(facts=facts, draws=draws, warm=warm), unclosed))
threading.Thread(target=late).start()
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["mine/train.py"], ["-m", "mine.train"]], ids=["script", "module"])
def test_a_forked_rank_is_like_a_fresh_one(start_pod, folder, target):
    (folder / "mine").mkdir()
    (folder / "mine/train.py").write_text(DESCRIBES_ITSELF)
    pod = start_pod("python", *target, "--lr", "a b")
    subprocess.run([sys.executable, *target, "--lr", "a b"], cwd=folder, env={"PATH": os.defpath})
    fresh = json.loads((folder / "out.json").read_text())
    pod.wait_until_ready()

    forked = []
    for attempt in (1, 2):
        assert [failure.exit_code for failure in pod.train(attempt).failures] == [7]
        forked.append(json.loads((folder / "out.json").read_text()))

    assert [each["warm"] for each in (fresh, *forked)] == [False, True, True]
    assert forked[0]["facts"] == forked[1]["facts"] == fresh["facts"]
    assert all(one != other for one, other in zip(forked[0]["draws"], forked[1]["draws"], strict=True))
    assert pod.report.warnings == ()


LEAVES_THINGS_OPEN = {
    "for its own globals to finalize": """
import gzip, os, torch
class Last:
    def __del__(self):
        os.rename("unfinished", "finished")
last, packed = Last(), gzip.open("out.gz", "wt")
packed.write("whole")
""",
    "where only torch reaches them": """
import gzip, os, torch
def hook(*_, log=open("unfinished", "w")):
    log.write("whole")
torch.nn.modules.module.register_module_forward_hook(hook)
torch.nn.Identity()(0)
""",
    "in a module of its own that outlives the script": """
import bz2, ctypes, sys, torch
kept = torch.kept = sys.modules["kept"] = type(sys)("kept")
kept.packed = bz2.open("kept.bz2", "wb")
kept.packed.write(b"whole")
ctypes.CDLL(None).puts(b"from native code")
""",
}


def test_a_rank_that_fails_finalizes_what_its_script_left_open(start_pod, folder):
    (folder / "train.py").touch()
    (folder / "unfinished").touch()
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()

    for attempt, script in enumerate(LEAVES_THINGS_OPEN.values(), start=1):
        (folder / "train.py").write_text(f"{script}raise SystemExit(7)")
        assert [failure.exit_code for failure in pod.train(attempt).failures] == [7]

    assert gzip.decompress((folder / "out.gz").read_bytes()) == b"whole"
    assert bz2.decompress((folder / "kept.bz2").read_bytes()) == b"whole"
    assert "from native code" in pod.log
    assert (folder / "finished").exists()
    assert (folder / "unfinished").read_text() == "whole"


def test_a_rank_that_fails_ends_with_the_code_that_python_would_give(start_pod, folder):
    (folder / "train.py").touch()
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()

    for attempt, (argument, code) in enumerate([("'no data'", 1), (-1, 255), (True, 1), (259, 3)], start=1):
        (folder / "train.py").write_text(f"raise SystemExit({argument})")
        assert [failure.exit_code for failure in pod.train(attempt).failures] == [code]

    assert "no data" in pod.log


HANGS_IN_A_NATIVE_DESTRUCTOR = """
import ctypes, torch
libc = ctypes.CDLL(None)
libc["__cxa_atexit"](libc.pause, None, None)
"""


def test_a_failed_rank_that_hangs_in_a_native_destructor_is_killed_and_keeps_its_exit_code(start_pod, folder):
    (folder / "train.py").write_text(f"{HANGS_IN_A_NATIVE_DESTRUCTOR}raise SystemExit(7)")
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()

    [failure] = pod.train().failures

    assert (failure.exit_code, failure.out_of_memory) == (7, False)


def test_a_failed_rank_may_take_longer_than_that_to_join_a_process_that_is_still_writing(start_pod, folder):
    """`multiprocessing` joins it in an exit handler that the fork server has registered."""
    (folder / "train.py").write_text(
        "import multiprocessing, time, torch\n"
        f"write = lambda: (time.sleep({TEARDOWN_SECONDS + 1}), open('written', 'w'))\n"
        "multiprocessing.get_context('fork').Process(target=write).start()\n"
        "raise SystemExit(7)"
    )
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()

    assert [failure.exit_code for failure in pod.train().failures] == [7]
    assert (folder / "written").exists()


def test_a_traceback_has_only_the_scripts_own_frames(start_pod, folder):
    (folder / "train.py").write_text("import helper")
    (folder / "helper.py").write_text("import missing_module")
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()

    [failure] = pod.train(1).failures

    assert re.findall(r'File ".*/(.*)"', failure.log_tail) == ["train.py", "helper.py"]
    assert "No module named 'missing_module'" in failure.log_tail


def test_a_variable_that_torch_reads_on_import_makes_ranks_start_cold(start_pod, folder):
    script = folder / "train.py"
    script.write_text("import os\nos.environ['WANDB_MODE'] = 'off'\nimport torch\nos.environ['OMP_NUM_THREADS'] = '1'")
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()
    assert pod.train(1).failures == ()
    assert pod.report.warnings == ()

    script.write_text("""
import os, torch
os.environ["TORCHINDUCTOR_MAX_AUTOTUNE"] = "1"
import torch._inductor.config
raise SystemExit(42 if torch._inductor.config.max_autotune else 0)
""")
    assert pod.train(2).failures[0].exit_code == 42

    [warning] = pod.wait(lambda report: report.warnings, "the reason").warnings
    assert warning.reason == "ColdStart"
    assert "TORCHINDUCTOR_MAX_AUTOTUNE" in warning.message
    script.write_text("import sys\nsys.exit('torch' in sys.modules)")
    assert pod.train(3).failures == ()


@pytest.mark.parametrize(
    ("path", "source", "reason"),
    [
        ("site/accelerate.py", "import os\nRANK = os.environ.get('LOCAL_RANK')", "accelerate reads LOCAL_RANK"),
        (
            "site/accelerate.py",
            # As after a touch of CUDA: all is well in this process, and not in its children.
            "import os, torch\nos.register_at_fork(after_in_child=lambda: setattr(torch, 'ones', None))",
            "a forked test process could not compute",
        ),
        ("mine/tokenize.py", "", "own module tokenize"),
    ],
    ids=["reads its rank", "poisons children", "is hidden by the user's"],
)
def test_a_library_that_is_unsafe_to_preload_makes_ranks_start_cold(start_pod, folder, path, source, reason):
    for name in ("site", "mine"):
        (folder / name).mkdir()
    (folder / path).write_text(source)
    (folder / "mine/train.py").write_text("import sys\nsys.exit('torch' in sys.modules)\nimport accelerate")
    pod = start_pod("python", "mine/train.py", PYTHONPATH=str(folder / "site"))

    [warning] = pod.wait_until_ready().warnings

    assert reason in warning.message
    assert pod.train().failures == ()


def test_ranks_outlive_their_fork_server_and_it_is_replaced(start_pod, folder):
    (folder / "train.py").write_text("""
import os, pathlib, sys, time
pathlib.Path("parent").write_text(str(os.getppid()))
while not os.path.exists("go"):
    time.sleep(0.01)
raise SystemExit(int(os.environ["RTJ_ATTEMPT"]) + 10 * ("torch" in sys.modules))
""")
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()
    pod.begin(1)
    server = read_pid(folder / "parent")

    os.kill(server, signal.SIGKILL)

    assert pod.wait(lambda report: report.ready_stage is None, "the loss").run.alive == 1
    (folder / "go").touch()
    assert pod.wait_until_ranks_end().failures[0].exit_code == 11
    assert pod.train(2).failures[0].exit_code == 12


def test_tf32_that_the_script_turns_on_before_it_imports_torch_is_on(start_pod, folder):
    (folder / "train.py").write_text("""
import os
os.environ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"] = "1"
import torch
assert torch.backends.cuda.matmul.allow_tf32
""")
    pod = start_pod("python", "train.py")
    pod.wait_until_ready()
    assert pod.train().failures == ()


PRINTS_WHAT_IS_LOADED = """
import sys
names = ("torch", "transformers.trainer", "torch._inductor.compile_fx")
print("loaded:", *(name for name in names if name in sys.modules))
raise SystemExit
from transformers import (
    Trainer,
)
torch.compile(model)
"""


@pytest.mark.parametrize(
    ("trainer", "loaded"),
    [
        ("", "torch transformers.trainer torch._inductor.compile_fx"),
        ("import os; os.environ.get('LOCAL_RANK')", "torch"),
    ],
    ids=["safe", "reads its rank"],
)
def test_what_libraries_load_on_first_use_is_warm_too_or_else_left_out(start_pod, folder, trainer, loaded):
    package = folder / "site/transformers"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("""
def __getattr__(name):
    if name != "Trainer":
        raise AttributeError(name)
    return __import__("transformers.trainer")
""")
    (package / "modeling_utils.py").touch()
    (package / "trainer.py").write_text(trainer)
    (folder / "train.py").write_text(PRINTS_WHAT_IS_LOADED)
    pod = start_pod("python", "train.py", PYTHONPATH=str(package.parent))

    assert pod.wait_until_ready().warnings == ()
    assert pod.train().failures == ()
    assert f"loaded: {loaded}\n" in pod.log
