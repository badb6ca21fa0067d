"""One sandbox for the whole run. RTJ_TEST_SANDBOX names the folder of a running one, to use it and leave it up."""

import os
import re
import secrets
import subprocess
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import pytest

from rtj.sandbox import Sandbox
from tests.e2e.cluster import REAL_IMAGE, REPOSITORY, Cluster
from tests.e2e.jobs import Job


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Tests that start a sandbox of their own go first, so that only one runs at a time. The image's users go last."""
    items.sort(key=lambda item: (_uses(item, "cluster"), _uses(item, "real_image") or item.path.stem == "test_install"))


def _uses(item: pytest.Item, fixture: str) -> bool:
    return fixture in getattr(item, "fixturenames", ())


@pytest.fixture(scope="session")
def cluster(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    if running := os.environ.get("RTJ_TEST_SANDBOX"):
        yield Cluster(Sandbox(running))
        return
    sandbox = Sandbox(tmp_path_factory.mktemp("sandbox"))
    # Many tests wait for a save to show, and some for a reason.
    sandbox.up(nodes=4, values=["statusIntervalSeconds=1", "waiting.explainAfterSeconds=3"])
    try:
        yield Cluster(sandbox)
    finally:
        sandbox.down(purge=True)


@pytest.fixture(scope="session", autouse=True)
def image_build(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Future | None]:
    """The image is built with the time that the earlier tests spend waiting."""

    def build(archive: Path) -> Path:
        command = [REPOSITORY / ".ci/when-idle", REPOSITORY / ".ci/build-image", archive]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return archive

    is_wanted = any(_uses(item, "real_image") for item in request.session.items)
    with ThreadPoolExecutor() as pool:
        yield pool.submit(build, tmp_path_factory.mktemp("image") / "rtj.tar") if is_wanted else None


@pytest.fixture(scope="session")
def real_image(cluster: Cluster, image_build: Future) -> str:
    """The name of the image that the Dockerfile builds, loaded on every node."""
    archive = image_build.result()
    cluster.sandbox.load(archive)
    archive.unlink()
    return REAL_IMAGE


@pytest.fixture
def job_name(request: pytest.FixtureRequest) -> str:
    return f"{re.sub('[^a-z0-9]+', '-', request.node.name[5:20])}x{secrets.token_hex(2)}"


@pytest.fixture
def job(request: pytest.FixtureRequest, cluster: Cluster, job_name: str) -> Iterator[Job]:
    """A job to apply. Afterwards it is deleted, and the nodes are healed of whatever the test did to them."""
    job, failures = Job(cluster, job_name), request.session.testsfailed
    yield job
    if request.session.testsfailed > failures:
        print(job.describe())
    job.delete()
    cluster.heal()


@pytest.fixture(scope="class")
def shared_job(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[Job]:
    job = Job(cluster, f"shared-{secrets.token_hex(2)}").apply(**request.cls.SPEC)
    yield job
    job.delete()


@pytest.fixture
def running_job(request: pytest.FixtureRequest, shared_job: Job) -> Iterator[Job]:
    """The job of a class's `SPEC`, training, with one node free. Its tests share it, which saves each a start."""
    failures = request.session.testsfailed
    shared_job.wait_for_more_steps(shared_job.wait_for_phase("Running")["attempt"])
    yield shared_job
    if request.session.testsfailed > failures:
        print(shared_job.describe())
    shared_job.cluster.heal()
