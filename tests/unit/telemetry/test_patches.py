"""The tables of torch's patched functions and private names, against the installed torch.

This file needs only torch and pytest, so that it can be run under each supported version.
"""

import importlib
import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

import pytest
import torch

from trainer_sidecar import torch_compat
from trainer_sidecar.protocol import constants
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.patches import PATCHES, Patch, Purpose
from trainer_sidecar.torch_compat import TorchName

TORCH_PATCHES = [each for each in PATCHES if each.target.module.startswith("torch")]
PRIVATE_NAMES = [
    *(each for each in vars(torch_compat).values() if isinstance(each, TorchName)),
    *(each for names in torch_compat.USED_DIRECTLY.values() for each in names),
]
BOOTSTRAP = {Purpose.TORCHRUN, Purpose.SPAWN, Purpose.RENDEZVOUS, Purpose.OWN_STORE, Purpose.BUILD_LOCK}
RANK = """
import importlib, json, torch, torch.distributed as dist
{change_torch}
from trainer_sidecar.protocol.telemetry_file import MissingPatches, TimingMetadata, read_message
from trainer_sidecar.telemetry import patches
from trainer_sidecar.telemetry.rank import telemetry

telemetry.install_hooks()
telemetry.record_torch_import()
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(4):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
telemetry._timing.patch_waits(patches.Purpose.FSDP2_WAIT)  # as on a GPU

def count_wrappers(target):
    if target.is_expected() and target.module.startswith("torch"):
        importlib.import_module(target.module)
    function, count = target.find(), 0
    while hasattr(function, "_rtj_purpose"):
        function, count = function.__wrapped__, count + 1
    return count

wrappers = {{str(each.target): count_wrappers(each.target) for each in patches.PATCHES}}
missing = read_message(telemetry.file.path, MissingPatches)
print(json.dumps({{
    "steps": telemetry.record.steps,
    "wrappers": wrappers,
    "missing": missing and vars(missing),
    "unreliable": read_message(telemetry.file.path, TimingMetadata).unreliable_reason,
}}))
"""


def run_rank(folder, change_torch=""):
    root = str(Path(torch_compat.__file__).parents[1])
    env = {**os.environ, "PYTHONPATH": root, constants.TELEMETRY_FILE_ENV: str(folder / "0")}
    script = RANK.format(change_torch=change_torch)
    return json.loads(
        subprocess.run([sys.executable, "-c", script], env=env, stdout=subprocess.PIPE, check=True).stdout
    )


def is_superseded(patch):
    return bool(patch.renamed_to) and hasattr(torch.distributed.ProcessGroup, patch.renamed_to)


@pytest.mark.parametrize("name", [*(each.target for each in TORCH_PATCHES), *PRIVATE_NAMES], ids=str)
def test_every_name_that_this_torch_should_have_exists(name):
    if name.is_expected():
        importlib.import_module(name.module)
        assert name.find() is not None


def test_no_target_is_in_the_table_twice_and_every_purpose_has_one():
    assert [target for target, count in Counter(str(each.target) for each in PATCHES).items() if count > 1] == []
    assert {each.purpose for each in PATCHES} == set(Purpose)


def test_a_rank_wraps_each_target_once_and_misses_none(tmp_path):
    found = run_rank(tmp_path)

    wanted = [each for each in TORCH_PATCHES if each.target.is_expected() and each.purpose not in BOOTSTRAP]
    expected = {str(each.target): int(not is_superseded(each)) for each in wanted}
    assert {target: found["wrappers"][target] for target in expected} == expected
    assert (found["steps"], found["missing"], found["unreliable"]) == (4, None, "")


def test_a_missing_target_is_published_and_makes_the_timings_unreliable_while_training_goes_on(tmp_path):
    found = run_rank(tmp_path, "del dist.Work.wait")

    assert found["missing"] == {"torch_version": torch.__version__, "targets": ["torch.distributed.Work.wait"]}
    assert found["unreliable"] == f"rtj could not patch torch.distributed.Work.wait under torch {torch.__version__}"
    assert found["steps"] == 4


@pytest.fixture
def install(monkeypatch):
    """Return a function that installs one row as if it were the whole table, and returns what is missing."""
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(patches, "missing", patches.MissingTargets())

    def install(*name, **versions):
        monkeypatch.setattr(patches, "PATCHES", [Patch(Purpose.SAVE, TorchName(*name, **versions))])
        patches.install(Purpose.SAVE, lambda original: lambda: original() + 1)
        return patches.missing.names

    return install


def test_a_module_that_torch_has_renamed_is_missed_although_nothing_imports_it(install):
    assert install("torch.distributed.renamed.away", "wait") == ["torch.distributed.renamed.away.wait"]


@pytest.mark.parametrize("versions", [{"since": (99, 0)}, {"before": (2, 0)}])
def test_a_target_of_another_version_is_not_missed(install, versions):
    assert install("torch", "no_such_name", **versions) == install("torch.no_such_module", "wait", **versions) == []


def test_a_missing_target_in_another_library_is_only_logged(install, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "library", ModuleType("library"))
    assert install("library", "save") == []
    patches.install_postponed()
    assert "could not patch library.save" in capsys.readouterr().err


def test_a_library_that_is_the_first_to_import_torch_is_patched_later(install, monkeypatch, tmp_path, capsys):
    (tmp_path / "library.py").write_text("import torch\ntorch.was_imported()\ncount = lambda: 0")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(torch, "was_imported", lambda: install("library", "count"), raising=False)
    library = importlib.import_module("library")
    del sys.modules["library"]

    patches.install_postponed()

    assert (library.count(), capsys.readouterr().err) == (1, "")


def test_the_target_in_safetensors_exists():
    pytest.importorskip("safetensors.torch")
    assert [each.target.find() is not None for each in PATCHES if "safetensors" in each.target.module] == [True]


def test_a_singletons_constructor_can_be_patched(monkeypatch):
    class Monitor:
        def __new__(cls):
            return cls

    monkeypatch.setitem(sys.modules, "library", library := ModuleType("library"))
    monkeypatch.setattr(patches, "PATCHES", [Patch(Purpose.CUPTI_USER, TorchName("library", "Monitor.__new__"))])
    library.Monitor, calls = Monitor, []
    patches.call_before(Purpose.CUPTI_USER, lambda: calls.append("before"))
    assert (Monitor(), calls) == (Monitor, ["before"])


def test_installing_twice_wraps_once(install, monkeypatch):
    monkeypatch.setitem(sys.modules, "library", library := ModuleType("library"))
    library.count = lambda: 0
    assert install("library", "count") == install("library", "count") == []
    assert library.count() == 1


@pytest.mark.parametrize(
    ("version", "is_expected"),
    [("2.12.1", False), ("2.13.0a0+git", False), ("2.13.0+cu128", True), ("2.14.0.dev1", True)],
)
def test_a_nightly_need_not_have_what_its_release_brings(monkeypatch, version, is_expected):
    monkeypatch.setattr(torch, "__version__", version)
    assert TorchName("torch", "new", since=(2, 13)).is_expected() == is_expected
