import shlex
import sys
from pathlib import Path

import pytest
from torch.distributed import run

from trainer_sidecar.supervisor.bootstrap.torchrun import is_entry_point, parse_call

LONG_SHEBANG = "#!/bin/sh\n'''exec' /long/bin/python \"$0\" \"$@\"\n' '''\n"
UV_ENTRY_POINT = """#!/venv/bin/python
# -*- coding: utf-8 -*-
import sys
from torch.distributed.run import main
if __name__ == "__main__":
    if sys.argv[0].endswith("-script.pyw"):
        sys.argv[0] = sys.argv[0][:-11]
    elif sys.argv[0].endswith(".exe"):
        sys.argv[0] = sys.argv[0][:-4]
    sys.exit(main())
"""


@pytest.mark.parametrize("env", [{}, {"PET_NPROC_PER_NODE": "4", "PET_NNODES": "2", "PET_MASTER_ADDR": "::1"}])
@pytest.mark.parametrize(
    "call",
    [
        "train.py",
        "--standalone --nproc-per-node 2 train.py --nproc-per-node 3 -m 'a b' ''",
        "--nproc_per_node=8 --nnodes=1:4 --node_rank 0 --master-port=1 --nproc-per-node=3 train.py",
        "--rdzv-backend c10d --rdzv_endpoint=host:1 --rdzv-id=x --max-restarts 3 -m package.train --lr=1",
        "--module train",
    ],
)
def test_a_common_call_is_read_as_torch_reads_it(monkeypatch, tmp_path, call, env):
    for name, value in {**env, "OMP_NUM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    config, _, arguments = run.config_from_args(run.parse_args([f"--log-dir={tmp_path}", *shlex.split(call)]))

    assert parse_call(shlex.split(call), env) == (config.nproc_per_node, tuple(arguments))


@pytest.mark.parametrize(
    "call",
    [
        "",
        "--help",
        "--nnodes",
        "--nnodes= train.py",
        "--nnodes=4:2 train.py",
        "--nproc-per-node=gpu train.py",
        "--nproc-per-node=0 train.py",
        "--nproc 2 train.py",
        "--master-addr --nnodes=2 train.py",
        "--role=reader train.py",
        "--no-python train.sh",
        "train.py -- --lr=1",
    ],
)
def test_any_other_call_is_left_to_torchrun(call):
    assert parse_call(shlex.split(call), {}) is None


@pytest.mark.parametrize("env", [{"PET_NPROC_PER_NODE": "auto"}, {"PET_MODULE": "1"}, {"PET_ROLE": "reader"}])
def test_a_call_with_other_options_in_its_environment_is_left_to_torchrun(env):
    assert parse_call(["train.py"], env) is None


def test_an_installers_script_is_told_from_a_wrapper():
    installed = (Path(sys.executable).parent / "torchrun").read_text()

    assert all(map(is_entry_point, (installed, UV_ENTRY_POINT, LONG_SHEBANG + UV_ENTRY_POINT.partition("\n")[2])))
    assert [is_entry_point(""), is_entry_point(f"import site_setup\n{installed}")] == [False, False]
