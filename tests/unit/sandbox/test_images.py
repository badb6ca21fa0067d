"""The runc wrapper that mounts the workspace."""

import json
import subprocess
from pathlib import Path

import pytest

from rtj.sandbox.images import runc_wrapper

VOLUME = {"destination": "/tmp", "options": ["rbind"]}


def mounts_given_to_runc(bundle: Path, environment: list[str], python_folder: str) -> list[str]:
    spec = {"process": {"env": environment}, "mounts": [VOLUME], "annotations": {"a": "b"}}
    (bundle / "config.json").write_text(json.dumps(spec, separators=(",", ":")))
    wrapper = runc_wrapper("true", ["/usr"], [python_folder])
    subprocess.run(["sh", "-c", wrapper, "runc", "create", "--bundle", bundle, "name"], check=True)
    result = json.loads((bundle / "config.json").read_text())
    assert result["process"]["env"] == environment
    return [mount["destination"] for mount in result["mounts"]]


@pytest.mark.parametrize("folder", ["/tmp/venv", '/home/o\'brien/R&D | "new"; $x/\\1/é'])
def test_the_workspace_is_mounted_around_the_pods_volumes(tmp_path: Path, folder: str) -> None:
    environment = ["SANDBOX_WORKSPACE_IMAGE=1", 'LOOKALIKE={"mounts":[],"annotations":{}}']

    assert mounts_given_to_runc(tmp_path, environment, folder) == ["/usr", "/tmp", folder]


def test_other_images_get_no_mounts(tmp_path: Path) -> None:
    assert mounts_given_to_runc(tmp_path, ["PATH=/bin"], "/venv") == ["/tmp"]
