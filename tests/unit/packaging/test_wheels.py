"""What the packages hold. tests/compat installs and runs them."""

import os
import shutil
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from tests.packages import REPOSITORY, build, copy_of_sources, run, unpacked


def files_in(folder: Path) -> set[str]:
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths}


@pytest.fixture(scope="module")
def source(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return copy_of_sources(tmp_path_factory.mktemp("source"))


def test_a_wheel_made_from_the_sdist_holds_every_file_and_finds_them(source: Path, tmp_path: Path) -> None:
    sdist = unpacked(build("sdist", source, tmp_path / "sdist"), tmp_path / "source")
    (sdist / "build/lib/rtj").mkdir(parents=True)
    (sdist / "build/lib/rtj/deleted.py").touch()
    site = unpacked(build("wheel", sdist, tmp_path / "wheel"), tmp_path / "site")

    shipped = {f"files/{name}/{path}" for name in ("charts", "crds", "examples") for path in files_in(source / name)}
    assert files_in(site / "rtj") == files_in(source / "operator/rtj") | shipped
    assert files_in(site / "trainer_sidecar") ^ files_in(source / "trainer_sidecar") <= {"pyproject.toml"}
    look = "from rtj.sandbox import chart, images as w; print(chart.DEFAULT_CHART, w.example_links()['/examples'])"
    found = run(sys.executable, "-c", look, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert found.split() == [f"{site}/rtj/files/charts/rtj", f"{site}/rtj/files/examples"]


def test_the_trainers_package_stands_alone(source: Path, tmp_path: Path) -> None:
    folder = source / "trainer_sidecar"
    before = files_in(folder)
    sdist = unpacked(build("sdist", folder, tmp_path / "sdist", "hatchling.build"), tmp_path / "source")
    site = unpacked(build("wheel", sdist, tmp_path / "wheel", "hatchling.build"), tmp_path / "site")

    wanted = {path for path in before if not path.startswith("sidecar/")} - {"pyproject.toml"}
    assert files_in(site / "trainer_sidecar") == wanted
    assert files_in(folder) == before
    [package] = metadata.distributions(path=[str(site)])
    assert (package.requires, package.metadata["Requires-Python"]) == (None, ">=3.10")
    assert package.version == tomllib.loads((source / "pyproject.toml").read_text())["project"]["version"]


def python_3_10() -> str | None:
    """pyenv's come first, since its shim on PATH may refuse to run."""
    return next(map(str, Path.home().glob(".pyenv/versions/3.10.*/bin/python")), None) or shutil.which("python3.10")


@pytest.mark.skipif(not python_3_10(), reason="needs Python 3.10")
def test_the_pods_code_imports_on_python_3_10_with_the_standard_library_alone() -> None:
    run(str(python_3_10()), "-I", "-S", "-B", REPOSITORY / "tests/compat/import_all.py", REPOSITORY, cwd=REPOSITORY)
