"""Reading the host: its Python, its id grants, its packages and what it lacks."""

import os
import platform
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from rtj.sandbox import SandboxError, images, namespaces, programs, requirements


def test_nested_and_system_folders_are_not_mounted_twice() -> None:
    paths = ["/a/venv/lib", "/a/venv", "/a/venv2", "/usr/lib/python3", "/", "/a/venv"]

    assert images.outermost(paths, covered=["/usr"]) == ["/a/venv", "/a/venv2"]


def test_the_import_path_and_editable_sources_are_in_the_workspace(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    on_path, package, module = tmp_path / "src", tmp_path / "package", tmp_path / "module.py"
    on_path.mkdir()
    package.mkdir()
    module.touch()
    finder = SimpleNamespace(MAPPING={"package": str(package), "module": str(tmp_path / "module")})
    monkeypatch.setitem(sys.modules, "__editable___example_finder", finder)
    monkeypatch.setenv("PYTHONPATH", str(on_path))

    assert {str(on_path), str(package), str(module)} <= set(images.python_folders())


@pytest.mark.parametrize(
    ("table", "first_id"),
    [
        ("bob:100000:65536\nann:165536:65536\n", 165536),
        ("1000:200000:65536", 200000),
        ("ann:100000:1000\nann:300000:65536", 300000),
        ("ann:0:65536", None),
        ("# nothing\nann:x:y", None),
    ],
)
def test_a_grant_must_be_the_users_own_and_large_enough(table: str, first_id: int | None) -> None:
    assert namespaces.find_grant(table, "ann", 1000) == first_id


@pytest.mark.skipif(os.geteuid() != 0, reason="needs the host's root")
def test_the_hosts_root_is_refused() -> None:
    with pytest.raises(SandboxError, match="must not run as the host's root"):
        namespaces.refuse_host_root()


def test_the_newest_containerd_that_runs_without_cgroups_is_picked() -> None:
    offers = [f"containerd | {version} | archive" for version in ("2.1.3-1", "1.7.12-0ubuntu4", "1.6.20~ds1-1")]

    assert programs.pick_containerd("\n".join(offers)) == "1.7.12-0ubuntu4"
    with pytest.raises(SandboxError, match=r"it has 2\.1\.3-1"):
        programs.pick_containerd(offers[0])


def test_one_message_names_all_that_is_missing(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    tmp_path.chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 54321)
    monkeypatch.setattr(platform, "release", lambda: "5.4.0-generic")

    with pytest.raises(SandboxError) as error:
        requirements.require_capable_machine(tmp_path / "cache", [str(tmp_path)])

    for remedy in ("upgrade the kernel", "install mount openssl uidmap", "usermod", "Debian or Ubuntu", "chmod"):
        assert remedy in str(error.value)
